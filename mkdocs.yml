site_name: based-jax
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: /tools/
hooks: [docs/tools/linked_source.py]
validation: {omitted_files: warn, unrecognized_links: warn, absolute_links: warn, anchors: warn}
extra_css: [tables.css]
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
nav:
  - index.md
  - Train a model: [training.md, data.md, models.md, python.md, evaluation.md]
  - Try an idea: [own-mixer.md, own-block.md, compare.md, sweeps.md]
  - Go larger: [scaling.md, baselines.md]
  - Pretrained models: [pretrained.md, linearizing.md]
  - Take the parts: [kernels.md, reuse.md]
  - Evidence: [findings.md, hierarchy.md, performance.md, status.md]
  - Reference: [reference/api.md, reference/config.md, reference/flags.md, architecture.md]
