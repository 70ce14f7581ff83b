-- The columns that every study has. Each task's channels and measures are added as DOUBLE columns.
CREATE TABLE study (format INTEGER, source VARCHAR, config JSON, outdated VARCHAR);
CREATE TABLE runs (
    arm VARCHAR, seed BIGINT, status VARCHAR, steps INTEGER, final_step INTEGER, reason VARCHAR,
    key VARCHAR, engine VARCHAR, eval_engine VARCHAR, versions JSON, hardware JSON,
    chosen_step INTEGER, trainable_parameters BIGINT, peak_memory_gb DOUBLE, eval_seconds DOUBLE,
    weights VARCHAR, trained_under VARCHAR, undeclared_files VARCHAR, folder VARCHAR, settings JSON, diagnosis VARCHAR
);
CREATE TABLE prompts (prompt_id VARCHAR, prompt VARCHAR, reference VARCHAR);
CREATE TABLE steps (arm VARCHAR, seed BIGINT, step INTEGER, seconds DOUBLE, entropy DOUBLE, reward DOUBLE);
CREATE TABLE rollouts (
    arm VARCHAR, seed BIGINT, step INTEGER, prompt_id VARCHAR, sample INTEGER, completion VARCHAR,
    gate VARCHAR, tokens INTEGER, policy_version INTEGER, advantage DOUBLE, reward DOUBLE, response VARCHAR,
    group_dropped BOOLEAN DEFAULT false, turns INTEGER, episode_end VARCHAR, truncated BOOLEAN
);
-- Each turn of each episode in `rollouts`, `samples` and `test_samples`, as `split` says.
CREATE TABLE turns (
    arm VARCHAR, seed BIGINT, split VARCHAR, suite VARCHAR, step INTEGER, prompt_id VARCHAR, sample INTEGER,
    turn INTEGER, opening VARCHAR, completion VARCHAR, tokens INTEGER, truncated BOOLEAN,
    source VARCHAR, observation VARCHAR, reward DOUBLE, channels JSON, chat STRUCT(role VARCHAR, content VARCHAR)[]
);
CREATE TABLE adapter_norms (arm VARCHAR, seed BIGINT, step INTEGER, layer VARCHAR, norm DOUBLE, step_norm DOUBLE);

-- The validation split, at every evaluated checkpoint.
CREATE TABLE samples (
    arm VARCHAR, seed BIGINT, step INTEGER, prompt_id VARCHAR, sample INTEGER, completion VARCHAR,
    gate VARCHAR, tokens INTEGER, response VARCHAR, turns INTEGER, episode_end VARCHAR, truncated BOOLEAN
);
CREATE TABLE prompt_metrics (
    arm VARCHAR, seed BIGINT, step INTEGER, prompt_id VARCHAR, metric VARCHAR, value DOUBLE
);
CREATE TABLE metrics (
    arm VARCHAR, seed BIGINT, step INTEGER, metric VARCHAR, value DOUBLE, prompts INTEGER, left_out INTEGER
);

-- The test split and the suites, at step 0 and each run's chosen step.
CREATE TABLE test_samples AS SELECT *, NULL::VARCHAR AS suite FROM samples;
CREATE TABLE test_prompt_metrics AS FROM prompt_metrics;
CREATE TABLE test_metrics AS FROM metrics;

-- The held-out prompts that are in the training data of an arm, or of one that it starts from.
CREATE TABLE trained_prompts (arm VARCHAR, prompt_id VARCHAR);

-- How each result differs from its step 0, or from its `baseline`'s result, and the test samples that are suspect.
CREATE TABLE behaviours (
    arm VARCHAR, seed BIGINT, kind VARCHAR, detail VARCHAR, before DOUBLE, after DOUBLE, suspect BOOLEAN,
    p DOUBLE, examples JSON, baseline VARCHAR, in_training BOOLEAN DEFAULT false
);
CREATE TABLE suspect_samples (arm VARCHAR, seed BIGINT, prompt_id VARCHAR, sample INTEGER);

-- What `add_contrasts` derives from the tables above.
CREATE TABLE selections (
    family VARCHAR, arm VARCHAR, settings JSON, metric VARCHAR, value DOUBLE,
    seeds INTEGER, complete BOOLEAN, best BOOLEAN, tried INTEGER, dropped_after INTEGER
);
CREATE TABLE contrasts (
    arm VARCHAR, baseline VARCHAR, metric VARCHAR, estimate DOUBLE, low DOUBLE, high DOUBLE,
    se DOUBLE, df DOUBLE, seeds INTEGER, prompts INTEGER, missing_pairs INTEGER,
    p DOUBLE, p_holm DOUBLE, verdict VARCHAR, seeds_needed INTEGER, contrast INTEGER, repeated_seeds INTEGER,
    level DOUBLE, planned_seeds INTEGER, settled BOOLEAN, prompts_needed INTEGER, seeds_with_prompts INTEGER,
    seconds_needed DOUBLE, usd_needed DOUBLE,
    by_seed JSON, missing_in_seeds INTEGER, flagged_seeds JSON, verdict_without VARCHAR,
    margin DOUBLE, more_collapses INTEGER, trained_prompts INTEGER,
    why VARCHAR, suspect BOOLEAN, from_finishing DOUBLE, from_content DOUBLE,
    clean_estimate DOUBLE, clean_low DOUBLE, clean_high DOUBLE,
    seeds_share DOUBLE, prompts_share DOUBLE, samples_share DOUBLE, buy_next VARCHAR, width_if_bought DOUBLE
);
CREATE TABLE flagged_runs (arm VARCHAR, seed BIGINT, kind VARCHAR, reason VARCHAR, lacks_values BOOLEAN);
CREATE TABLE equal_cost (
    contrast INTEGER, arm VARCHAR, baseline VARCHAR, metric VARCHAR, cost VARCHAR, budget DOUBLE,
    estimate DOUBLE, low DOUBLE, high DOUBLE, seeds INTEGER, prompts INTEGER
);
CREATE TABLE test_overlaps (tested VARCHAR, trained VARCHAR, shared INTEGER, prompts INTEGER);
