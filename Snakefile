# Runs the study in config/config.yaml, or the one that --configfile names.

from grpoflow import BUNDLE


include: BUNDLE / "rules" / "study.smk"


rule all:
    default_target: True
    input:
        flow.everything(),
