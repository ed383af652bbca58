# Each hook is a part of scripts/lint, so it uses the tools and versions that CI does.
repos:
  - repo: local
    hooks:
      - id: style
        name: ruff
        entry: scripts/lint style
        language: system
        files: \.(pyi?|ipynb|md|toml)$
        pass_filenames: false
      - id: types
        name: mypy
        entry: scripts/lint types
        language: system
        files: ^(ggnb/|pyproject\.toml$)
        pass_filenames: false
      - id: imports
        name: import-linter and deptry
        entry: scripts/lint imports
        language: system
        files: \.(py|ipynb|toml)$
        pass_filenames: false
      - id: cpp
        name: clang-format
        entry: scripts/lint cpp
        language: system
        types_or: [c, c++]
        pass_filenames: false
      - id: js
        name: tsc and biome
        entry: scripts/lint js
        language: system
        files: ^js/
        pass_filenames: false
