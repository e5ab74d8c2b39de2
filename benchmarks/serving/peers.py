"""The versions of the serving peers. Only the workers import the libraries themselves."""

from importlib.metadata import version


def versions():
    packages = {"PyTorch": "torch", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
    return [f"{name} {version(package)}" for name, package in packages.items()]
