-- `judge_calls` from `ledger_lines` (the ledger's files) and `prices` (the study's, today).
CREATE TABLE judge_calls AS
WITH ended AS (
    FROM ledger_lines WHERE status <> 'unknown'
), calls AS (
    FROM ended
    UNION ALL
    FROM (FROM ledger_lines WHERE status = 'unknown') ANTI JOIN (SELECT file, id FROM ended) USING (file, id)
), rated AS (
    SELECT calls.*, coalesce(prices.rates, calls.prices) AS rates
    FROM calls LEFT JOIN prices USING (source, model)
), priced AS (
    SELECT *, coalesce(
        reported_usd,
        ((input_tokens - cached_tokens) * rates[1] + cached_tokens * rates[2] + output_tokens * rates[3]) / 1e6,
        CASE WHEN input_tokens + output_tokens = 0 THEN 0 END
    ) AS usd
    FROM rated
)
SELECT
    arm, seed, stage, step, source, model, status, cached,
    make_timestamp((time * 1e6)::BIGINT) AS time,
    latency,
    if(cached, 0, input_tokens) AS input_tokens,
    if(cached, 0, cached_tokens) AS cached_tokens,
    if(cached, 0, output_tokens) AS output_tokens,
    if(cached, 0, reasoning_tokens) AS reasoning_tokens,
    if(cached, 0, usd) AS cost_usd,
    if(cached, usd, 0) AS saved_usd,
    detail
FROM priced;
