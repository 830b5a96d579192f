site_name: lopt
site_description: Learned optimizers and K-FAC for JAX and Equinox.
docs_dir: ../docs
site_dir: ../site
strict: true
theme:
  name: readthedocs
  highlightjs: false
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
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
nav:
  - Concepts: index.md
  - Examples: examples.md
  - The pretrained optimizer: pretrained.md
  - PyTorch: pytorch.md
  - Published optimizers: published.md
  - Optimizers: optimizers.md
  - Tasks: tasks.md
  - Data: data.md
  - Estimators: estimators.md
  - K-FAC: kfac.md
  - Is K-FAC worth it?: kfac-results.md
  - Laplace and influence: curvature.md
  - Variational Monte Carlo: helium.md
  - Recipes and the CLI: recipes.md
  - Sweeps: sweeps.md
  - Comparing: comparing.md
  - Runs: long-runs.md
  - Devices and hosts: devices.md
  - File formats: formats.md
  - Performance: performance.md
  - Coming from other libraries: migrating.md
  - Contributing: contributing.md
  - API reference: reference.md
