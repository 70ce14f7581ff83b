rule database:
    """Gather every run, score and judge call into one DuckDB file."""
    input:
        unpack(flow.database_inputs),
    output:
        database=flow.results / "study.duckdb",
    log:
        flow.results / "logs/database.log",
    conda:
        flow.conda
    resources:
        mem_mb=flow.memory("database"),
    params:
        job=flow.job("database"),
    shell:
        "{params.job:q} {log:q}"


rule report:
    """Write the report from the database."""
    input:
        unpack(flow.report_inputs),
    output:
        report=flow.results / "report.html",
    log:
        flow.results / "logs/report.log",
    conda:
        flow.conda
    resources:
        mem_mb=flow.memory("report"),
    params:
        job=flow.job("report"),
    shell:
        "{params.job:q} {log:q}"
