rule begin:
    """Every job that is due follows this one. Its input is newer than any result until it has run."""
    input:
        flow.inputs("begin"),
    output:
        begun=flow.results / "store/jobs/{command}.begun",
    log:
        flow.results / "store/jobs/{command}.log",
    retries: 0
    localrule: True
    conda:
        flow.conda
    shell:
        "touch -d @1 {input:q} 2> {log:q} && date +%s%N > {output:q}"


rule fetch:
    """Download a model and pin its revision, so that later jobs need no network for it."""
    input:
        flow.inputs("fetch"),
    output:
        pin=flow.results / "store/models/{key}.json",
    log:
        flow.results / "logs/fetch/{key}.log",
    retries: 0
    localrule: True
    conda:
        flow.conda
    params:
        job=flow.job("fetch"),
    shell:
        "{params.job:q} {log:q} {wildcards.key}"


rule download:
    """Copy a data set from the Hub, for the same reason."""
    input:
        flow.inputs("download"),
    output:
        record=flow.results / "store/hub/{key}.json",
    log:
        flow.results / "logs/download/{key}.log",
    retries: 0
    localrule: True
    conda:
        flow.conda
    params:
        job=flow.job("download"),
    shell:
        "{params.job:q} {log:q} {wildcards.key}"


rule prepare:
    """Split the prompts, and write them as Arrow."""
    input:
        flow.inputs("prepare"),
    output:
        done=touch(flow.results / "store/jobs/{key}.prepare"),
    log:
        flow.results / "logs/prepare/{key}.log",
    retries: 2
    conda:
        flow.conda
    resources:
        **flow.resources("prepare"),
    params:
        job=flow.job("prepare"),
    shell:
        "{params.job:q} {log:q} {wildcards.key}"


rule data:
    """Put the first arm's splits where users look for them."""
    input:
        flow.inputs("data"),
    output:
        folder=directory(flow.results / "data"),
    log:
        flow.results / "logs/data.log",
    retries: 0
    localrule: True
    conda:
        flow.conda
    params:
        job=flow.job("data"),
    shell:
        "{params.job:q} {log:q}"
