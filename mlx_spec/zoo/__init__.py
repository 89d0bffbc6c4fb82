"""The zoo: the models that mlx-spec knows by a short name. Finds, downloads and quantizes a model's files."""
