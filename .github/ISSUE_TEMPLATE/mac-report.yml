name: Report from a Mac
description: Share what `mlx-spec doctor` measures on your Mac, whether all went well or not.
title: "Mac report: "
body:
  - type: markdown
    attributes:
      value: |
        `mlx-spec doctor` checks and times the Metal kernels on random weights, so it downloads nothing. Plug the Mac in
        and close other heavy programs first. The line `cache` has your home folder's name, which you may remove.
  - type: input
    id: mac
    attributes:
      label: Your Mac
      description: The number of GPU cores is in System Settings > General > About > System Report > Graphics/Displays.
      placeholder: MacBook Pro, M4 Pro, 16 GPU cores, 24 GB
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `mlx-spec doctor`
      render: text
    validations:
      required: true
  - type: textarea
    id: doctor-json
    attributes:
      label: The file from `mlx-spec doctor --json > doctor.json`
      description: Drop it here if a kernel was wrong or failed, or if the tensor layout is not as the kernels assume.
  - type: textarea
    id: bench
    attributes:
      label: The output of `mlx-spec bench`
      description: This is optional. It downloads the default model, and compares it with mlx-lm on real prompts.
      render: text
  - type: textarea
    id: notes
    attributes:
      label: Anything else
      description: For example, how long the first answer took, or a warning that you saw.
