site_name: Loopwright
site_description: A tensor expression and scheduling compiler
site_dir: build/site
use_directory_urls: false  # so that the site can be read from the disk
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, loopwright, tutorials]
hooks: [tools/manual/pages.py]

theme:
  name: material
  font: false  # the default comes from another host
  features: [content.code.copy, navigation.footer, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/manual/reference.py]
            docstring_style: null
            filters: ["!^_", "^__call__$"]
            members_order: [__all__, source]
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Expressions: language.md
  - Operators: ops.md
  - Schedules: schedules.md
  - Schedule primitives: primitives.md
  - Intrinsics and C functions: intrinsics.md
  - Tuning: tuning.md
  - Deployment and the C ABI: deployment.md
  - GPUs: gpu.md
  - Models: models.md
  - Sizes, control flow and state: sizes.md
  - Low precision: precision.md
  - ONNX operators: onnx-operators.md
  - Derivatives: derivatives.md
  - Batches, loops and SciPy: science.md
  - Coming from TVM: tvm.md
  - Limits and formats: limits.md
  - Performance: performance.md
  - Architecture: architecture.md
  - Changelog: changelog.md
  - Contributing: contributing.md
  - Tutorials:
      - A matrix product: tutorials/matmul.md
      - Shipping to C: tutorials/deploy.md
      - A pretrained model: tutorials/model.md
      - Exporting a decoder: tutorials/export_decoder.md
      - Generating text: tutorials/generate.md
      - Fitting a model: tutorials/likelihood.md
      - Training a network: tutorials/digits.md
      - Training on several ranks: tutorials/digits_mpi.md
      - A custom gradient: tutorials/gradient.md
      - Your own code in a kernel: tutorials/tensorize.md
      - GPU schedules: tutorials/gpu.md
  - API reference:
      - reference/loopwright.md
      - reference/te.md
      - reference/ops.md
      - reference/autotune.md
      - reference/driver.md
      - reference/runtime.md
      - reference/graph.md
      - reference/bridges.md
      - reference/numpy.md
      - reference/scipy.md
      - reference/ir.md
