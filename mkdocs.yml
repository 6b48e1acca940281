# The settings of `make docs`, which builds the site with Zensical.
site_name: secagg
site_description: Secure aggregation with differential privacy
docs_dir: build/site-source  # written by docs/stage_site.py
site_dir: build/site
use_directory_urls: false

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false  # The default fonts are loaded from another host.
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

# Paths are relative to the repository root.
nav:
  - Overview: README.md
  - Tutorial:
      - Your first secure sum: docs/first-sum.md
      - Your first private training run: docs/first-training.md
      - Deploy to five sites: docs/deployment.md
  - How-to guides:
      - Embed secure rounds: docs/rounds.md
      - Add differential privacy: docs/privacy.md
      - Compute ε: docs/accounting.md
      - Run rounds over the network: docs/transport.md
      - Describe the cohort: docs/statistics.md
      - Train your own model: docs/training.md
      - Data, steps and metrics: docs/tasks.md
      - Handle heterogeneity and poisoning: docs/federations.md
      - Compress uploads: docs/compression.md
      - Add a server algorithm: docs/custom-algorithm.md
      - Write a report: docs/report.md
      - Operate a deployment: docs/operations.md
      - Read a ledger: docs/ledger.md
      - Test your integration: docs/testing.md
      - Measure leakage: docs/leakage.md
      - Use with Flower: docs/flower.md
      - Use with NVFlare: docs/nvflare.md
      - Use with PyTorch DDP: docs/ddp.md
      - Use with Opacus: docs/opacus.md
      - Use with Ray: docs/ray.md
  - Examples:
      - Fine-tune a ResNet: docs/example-resnet.md
      - Train a LoRA adapter: docs/example-lora.md
      - Segment images: docs/example-segmentation.md
  - Concepts:
      - How it works: docs/concepts.md
      - Glossary: docs/glossary.md
      - Security: SECURITY.md
      - Large cohorts and models: docs/scale.md
      - Verification: docs/verification.md
      - Architecture: docs/architecture.md
  - Reference:
      - Settings: docs/configuration.md
      - Commands: docs/commands.md
      - Python API:
          - Core: docs/api-core.md
          - Differential privacy: docs/api-dp.md
          - Transport: docs/api-transport.md
          - Training: docs/api-fl.md
          - Adapters: docs/api-adapters.md
          - Testing: docs/api-testing.md
      - Measurements: docs/measurements.md
  - Specifications:
      - Protocol: specs/protocol.md
      - State diagrams: specs/diagrams.md
      - Sizing: specs/sizing.md
      - Encoding: specs/encoding.md
      - Privacy: specs/privacy.md
      - Accounting: specs/accounting.md
      - Ledger: specs/ledger.md
      - Statistics: specs/statistics.md
      - Transport: specs/transport.md
      - Compression: specs/compression.md
  - Project:
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md
