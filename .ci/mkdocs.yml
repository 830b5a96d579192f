site_name: lopt
site_description: Learned optimizers and K-FAC for JAX and Equinox.
docs_dir: ../docs
site_dir: ../site
strict: true
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../src]
          options:
            extensions: [constructors.py]
            docstring_style: null  # The docstrings are plain Markdown.
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
nav:
  - Start here: index.md
  - Meta-training:
      - Meta-training: estimators.md
      - Learned optimizers: optimizers.md
      - Tasks: tasks.md
      - Data: data.md
      - Examples: examples.md
  - Experiments:
      - Recipes: recipes.md
      - Comparing: comparing.md
      - Running and resuming: long-runs.md
      - Sweeps: sweeps.md
      - Devices and hosts: devices.md
  - Training a model:
      - The pretrained optimizer: pretrained.md
      - In PyTorch: pytorch.md
      - K-FAC: kfac.md
      - Error bars and influence: curvature.md
  - Results:
      - Performance: performance.md
      - The pretrained optimizer: pretrained-results.md
      - K-FAC: kfac-results.md
  - Reference:
      - Commands: commands.md
      - Errors and their cures: errors.md
      - API reference: reference.md
      - File formats: formats.md
      - Coming from other libraries: migrating.md
      - Changelog: changelog.md
      - Contributing: contributing.md
