"""What the Snakemake rules call: the controller's view of a study, and the jobs."""
