# Snakemake reads this on every run, and it overrides --profile: keep retries and resources out of it.

# grpoflow holds a lock that ends with its process, so a killed study needs no --unlock.
nolock: true
rerun-incomplete: true
keep-going: true
# grpoflow decides by its specs which jobs are due, so file times are all that Snakemake has to watch.
rerun-triggers: [mtime]
scheduler: greedy
# While jobs run, show a table of the runs in place of Snakemake's lines. `snakemake -p` shows those lines instead.
logger: [grpoflow]
