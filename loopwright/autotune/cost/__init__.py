"""The learned cost model. The analytic models are `cpu.estimate` and `gpu.estimate`."""
