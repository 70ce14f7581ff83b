rule fetch:
    """Download a model and pin its revision, so that later jobs need no network for it."""
    output:
        pin=flow.results / "store/models/{key}.json",
    log:
        flow.results / "logs/fetch/{key}.log",
    localrule: True
    conda:
        flow.conda
    params:
        job=flow.job("fetch"),
    shell:
        "{params.job:q} {log:q} {wildcards.key}"


rule download:
    """Copy a data set from the Hub, for the same reason."""
    output:
        record=flow.results / "store/hub/{key}.json",
    log:
        flow.results / "logs/download/{key}.log",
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
        unpack(flow.prepare_inputs),
    output:
        splits=flow.results / "store/data/{key}/splits.json",
    log:
        flow.results / "logs/prepare/{key}.log",
    conda:
        flow.conda
    resources:
        mem_mb=flow.memory("prepare"),
    params:
        job=flow.job("prepare"),
    shell:
        "{params.job:q} {log:q} {wildcards.key}"


rule data:
    """Put the first arm's splits where users look for them."""
    input:
        unpack(flow.data_inputs),
    output:
        folder=directory(flow.results / "data"),
    log:
        flow.results / "logs/data.log",
    localrule: True
    conda:
        flow.conda
    params:
        job=flow.job("data"),
    shell:
        "{params.job:q} {log:q}"
