"""What a student never opens: flags and printing, files and downloads, figures, many GPUs."""
