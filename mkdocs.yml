site_name: Jalon
site_description: A durable workflow engine for agents.
# So that links work when a page is opened from disk. The search needs a server.
use_directory_urls: false

nav:
  - Getting started:
      - Overview: index.md
      - tutorial.md
      - concepts.md
      - recipes.md
  - Workflows:
      - workflows.md
      - values.md
      - testing.md
      - services.md
      - batches.md
      - batch-files.md
      - schedules.md
      - flow-control.md
      - machines.md
      - embedding.md
  - Agents:
      - From other frameworks:
          - Overview: frameworks.md
          - pydantic-ai.md
          - openai-agents.md
          - langchain.md
          - langgraph.md
      - In Markdown:
          - agents.md
          - autonomy.md
          - agent-files.md
          - permissions.md
          - tools.md
          - models.md
      - As typed programs:
          - The .tb language: language.md
          - programs.md
  - In production:
      - dashboard.md
      - replay.md
      - traces.md
      - audit.md
      - operations.md
      - processes.md
      - upgrading.md
  - Reference:
      - guarantees.md
      - api.md
      - cli.md
      - commands.md
      - http-api.md
      - performance.md
      - architecture.md

exclude_docs: |
  *.py
  __pycache__/

# `--strict` turns each of these warnings into a failure.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The site asks no other host for anything. So there are no web fonts and no `repo_url`.
theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - navigation.tabs.sticky
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css:
  - assets/site.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as GitHub's.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      # Also split at dots and brackets, so that `resume_all` finds `engine.resume_all(ids)`.
      separator: '[\s\-.,:=()\[\]"/]+'
  - mkdocstrings:
      handlers:
        python:
          # There are no `paths`: the source folders become `jalon` only once they are installed.
          options:
            docstring_section_style: list
            group_by_category: false
            heading_level: 3
            line_length: 80
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_root_members_full_path: true
            show_signature_annotations: true
            show_source: false
