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
  - Training a model:
      - The pretrained optimizer: pretrained.md
      - In PyTorch: pytorch.md
      - Celo2, Celo and VeLO: published.md
      - K-FAC: kfac.md
      - Laplace and influence: curvature.md
      - Variational Monte Carlo: helium.md
  - Meta-training:
      - Meta-training: estimators.md
      - Examples: examples.md
      - Learned optimizers: optimizers.md
      - Tuning an optax optimizer: hyperparameters.md
      - Transfer over width: width.md
      - Tasks: tasks.md
      - Data: data.md
  - Experiments:
      - Running recipes: recipes.md
      - Sweeps: sweeps.md
      - Comparing: comparing.md
      - Stopping and resuming: long-runs.md
      - Devices and hosts: devices.md
  - Results:
      - The pretrained optimizer: pretrained-results.md
      - K-FAC: kfac-results.md
      - Performance: performance.md
  - Reference:
      - API reference: reference.md
      - File formats: formats.md
      - Coming from other libraries: migrating.md
      - Changelog: changelog.md
      - Contributing: contributing.md
