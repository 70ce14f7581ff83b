checkpoint look:
    """After each round of runs, decide which to add: more seeds for unsettled contrasts, or a sweep's next points."""
    input:
        flow.inputs("look"),
    output:
        decision=flow.results / "store/looks/{round}.json",
    log:
        flow.results / "logs/look/{round}.log",
    retries: 0
    localrule: True
    conda:
        flow.conda
    params:
        job=flow.job("look"),
    shell:
        "{params.job:q} {log:q} {wildcards.round}"


flow.look = checkpoints.look


rule database:
    """Gather every run, score and judge call into one DuckDB file."""
    input:
        flow.inputs("database"),
    output:
        database=flow.results / "study.duckdb",
    log:
        flow.results / "logs/database.log",
    retries: 2
    conda:
        flow.conda
    resources:
        **flow.resources("database"),
    params:
        job=flow.job("database"),
    shell:
        "{params.job:q} {log:q}"


rule report:
    """Write the report from the database."""
    input:
        flow.inputs("report"),
    output:
        report=flow.results / "report.html",
    log:
        flow.results / "logs/report.log",
    retries: 2
    conda:
        flow.conda
    resources:
        **flow.resources("report"),
    params:
        job=flow.job("report"),
    shell:
        "{params.job:q} {log:q}"
