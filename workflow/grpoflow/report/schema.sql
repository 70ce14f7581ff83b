-- The columns that every study has. Each task's channels and measures are added as DOUBLE columns.
CREATE TABLE study (format INTEGER, source VARCHAR, config JSON);
CREATE TABLE runs (
    arm VARCHAR, seed BIGINT, status VARCHAR, steps INTEGER, final_step INTEGER, reason VARCHAR,
    key VARCHAR, engine VARCHAR, eval_engine VARCHAR, versions JSON, hardware JSON
);
CREATE TABLE prompts (prompt_id VARCHAR, prompt VARCHAR);
CREATE TABLE steps (arm VARCHAR, seed BIGINT, step INTEGER, seconds DOUBLE, entropy DOUBLE, reward DOUBLE);
CREATE TABLE rollouts (
    arm VARCHAR, seed BIGINT, step INTEGER, prompt_id VARCHAR, sample INTEGER, completion VARCHAR,
    gate VARCHAR, tokens INTEGER, policy_version INTEGER, advantage DOUBLE, reward DOUBLE
);
CREATE TABLE samples (
    arm VARCHAR, seed BIGINT, step INTEGER, prompt_id VARCHAR, sample INTEGER, completion VARCHAR,
    gate VARCHAR, tokens INTEGER
);
CREATE TABLE prompt_metrics (
    arm VARCHAR, seed BIGINT, step INTEGER, prompt_id VARCHAR, metric VARCHAR, value DOUBLE
);
CREATE TABLE contrasts (
    arm VARCHAR, baseline VARCHAR, metric VARCHAR, estimate DOUBLE, low DOUBLE, high DOUBLE,
    se DOUBLE, df DOUBLE, seeds INTEGER, prompts INTEGER
);
CREATE TABLE metrics (
    arm VARCHAR, seed BIGINT, step INTEGER, metric VARCHAR, value DOUBLE, prompts INTEGER, left_out INTEGER
);
