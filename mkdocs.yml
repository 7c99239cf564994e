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
  - Guides:
      - train-on-text.md
      - baselines.md
      - own-mixer.md
      - own-block.md
      - run-on-a-cluster.md
      - start-from-pretrained.md
      - chat.md
      - linearize-a-model.md
      - reuse.md
  - Reference:
      - reference/api.md
      - reference/config.md
      - reference/flags.md
      - commands.md
      - models.md
      - data.md
      - training.md
      - recipes.md
      - python.md
      - checking.md
      - sweeps.md
      - evaluation.md
      - scaling.md
      - clusters.md
      - pretrained.md
      - linearizing.md
      - contexts.md
      - kernels.md
      - gated-kernels.md
      - choosing-kernels.md
      - hierarchy.md
      - dna.md
      - architecture.md
  - Results:
      - findings.md
      - papers.md
      - recall.md
      - hierarchy-trained.md
      - language-modeling.md
      - linearizing-results.md
      - performance.md
