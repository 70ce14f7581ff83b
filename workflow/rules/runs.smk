# A job takes a cohort of one or more runs through a stage, and succeeds even if some of them fail. A local rule for
# each run then passes on its result, or fails.


rule train:
    """Train a cohort on one base model. Checkpoints live in the store, so no deleted output loses any."""
    input:
        flow.inputs("train"),
    output:
        receipts=directory(flow.results / "store/jobs/{job}.train"),
    log:
        flow.results / "logs/train/{job}.log",
    conda:
        flow.conda
    threads: flow.threads("train")
    resources:
        **flow.resources("train"),
    params:
        job=flow.job("train"),
    shell:
        "{params.job:q} {log:q} {wildcards.job}"


rule publish:
    """Put a run's result where users look."""
    input:
        flow.inputs("publish"),
    output:
        final=directory(flow.results / "{arm}/seed-{seed}/final"),
        outcome=flow.results / "{arm}/seed-{seed}/run.json",
    log:
        flow.results / "logs/publish/{arm}.seed-{seed}.log",
    retries: 0
    localrule: True
    conda:
        flow.conda
    params:
        receipt=flow.receipt("train"),
        job=flow.job("publish"),
    shell:
        "test -e {params.receipt:q} && {params.job:q} {log:q} {wildcards.arm} {wildcards.seed}"


rule final:
    """An arm's result is that of its first seed."""
    input:
        flow.inputs("final"),
    output:
        final=directory(flow.results / "{arm}/final"),
    log:
        flow.results / "logs/final/{arm}.log",
    retries: 0
    localrule: True
    conda:
        flow.conda
    params:
        job=flow.job("final"),
    shell:
        "{params.job:q} {log:q} {wildcards.arm}"


rule sample:
    """Sample held-out prompts from each of a cohort's evaluated checkpoints."""
    input:
        flow.inputs("sample"),
    output:
        receipts=directory(flow.results / "store/jobs/{job}.sample"),
    log:
        flow.results / "logs/sample/{job}.log",
    conda:
        flow.conda
    threads: flow.threads("sample")
    resources:
        **flow.resources("sample"),
    params:
        job=flow.job("sample"),
    shell:
        "{params.job:q} {log:q} {wildcards.job}"


rule score:
    """Score those samples. It is a rule of its own so that a new judge never resamples."""
    input:
        flow.inputs("score"),
    output:
        receipts=directory(flow.results / "store/jobs/{job}.score"),
    log:
        flow.results / "logs/score/{job}.log",
    conda:
        flow.conda
    threads: flow.threads("score")
    resources:
        **flow.resources("score"),
    params:
        job=flow.job("score"),
    shell:
        "{params.job:q} {log:q} {wildcards.job}"


rule scored:
    """A run's scores are there."""
    input:
        flow.inputs("scored"),
    output:
        done=flow.results / "store/jobs/{arm}.seed-{seed}.scored",
    log:
        flow.results / "logs/scored/{arm}.seed-{seed}.log",
    retries: 0
    localrule: True
    conda:
        flow.conda
    params:
        receipt=flow.receipt("score"),
    shell:
        "cp {params.receipt:q} {output.done:q} 2> {log:q}"
