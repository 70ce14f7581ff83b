# The whole workflow. `flow` knows the study, and the rules only wire its files together.

from grpoflow.pipeline.controller import Controller

flow = Controller(workflow, config)


wildcard_constraints:
    arm="[^/]+",
    seed=r"\d+",
    job="[^/]+",
    round=r"\d+",


onstart:
    flow.start()


onsuccess:
    flow.after_success()


onerror:
    flow.after_failure(log)


include: "inputs.smk"
include: "runs.smk"
include: "report.smk"
