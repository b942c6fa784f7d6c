site_name: Abele
site_dir: build/manual
theme: readthedocs
strict: true

nav:
  - index.md
  - porting.md
  - graphs.md
  - sessions.md
  - training.md
  - checkpoints.md
  - models.md
  - quantization.md
  - generation.md
  - model-files.md
  - serving.md
  - tokenizers.md
  - finetuning.md
  - scaling.md
  - debugging.md
  - custom-ops.md
  - exporting.md
  - npu.md
  - performance.md
  - promises.md
  - architecture.md
  - kernels.md
  - reference.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            # Parameters that are alike share one entry in a docstring.
            docstring_options: {warnings: false}
            filters: ["!^_"]
