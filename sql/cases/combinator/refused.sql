-- Chains that ClickHouse 26.11 refuses, with its codes.
-- suite: clickhouse

-- # o103_sumIfIf
SELECT g, sumIfIf(x, c, c) AS v FROM events GROUP BY g
-- error: ILLEGAL_AGGREGATION

-- # o104_sumIf
SELECT g, sumIf(x) AS v FROM events GROUP BY g
-- error: ILLEGAL_TYPE_OF_ARGUMENT

-- # o105_sumIf
SELECT g, sumIf(x, k) AS v FROM events GROUP BY g
-- error: ILLEGAL_TYPE_OF_ARGUMENT

-- # o106_sumNull
SELECT g, sumNull(x) AS v FROM events GROUP BY g
-- error: UNKNOWN_AGGREGATE_FUNCTION

-- # o107_sumArray
SELECT g, sumArray(x) AS v FROM events GROUP BY g
-- error: ILLEGAL_TYPE_OF_ARGUMENT

-- # o108_sumForEach
SELECT g, sumForEach(x) AS v FROM events GROUP BY g
-- error: ILLEGAL_TYPE_OF_ARGUMENT

-- # o109_sumTuple
SELECT g, sumTuple(x) AS v FROM events GROUP BY g
-- error: ILLEGAL_TYPE_OF_ARGUMENT

-- # o110_sumMap
SELECT g, sumMap(x) AS v FROM events GROUP BY g
-- error: NUMBER_OF_ARGUMENTS_DOESNT_MATCH

-- # o111_sumMerge
SELECT g, sumMerge(x) AS v FROM events GROUP BY g
-- error: ILLEGAL_TYPE_OF_ARGUMENT

-- # o112_nosuchIf
SELECT g, nosuchIf(x, c) AS v FROM events GROUP BY g
-- error: UNKNOWN_FUNCTION

-- # o113_sumResample
SELECT g, sumResample(0, 10, 0)(x, k) AS v FROM events GROUP BY g
-- error: ARGUMENT_OUT_OF_BOUND

-- # o114_sumResample
SELECT g, sumResample(x, k) AS v FROM events GROUP BY g
-- error: NUMBER_OF_ARGUMENTS_DOESNT_MATCH

-- # o115_sumIfArray
SELECT g, sumIfArray(xs, c) AS v FROM events GROUP BY g
-- error: ILLEGAL_TYPE_OF_ARGUMENT

-- # o116_sumArgMin
SELECT g, sumArgMin(x) AS v FROM events GROUP BY g
-- error: NUMBER_OF_ARGUMENTS_DOESNT_MATCH

-- # o117_avgSimpleState
SELECT g, avgSimpleState(x) AS v FROM events GROUP BY g
-- error: BAD_ARGUMENTS

-- # o118_avgMerge_of_sumState
-- states: SELECT g, k, sumState(x) AS st FROM events GROUP BY g, k
SELECT g, avgMerge(st) AS v FROM states GROUP BY g
-- error: ILLEGAL_TYPE_OF_ARGUMENT
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumState(x) AS st FROM events GROUP BY g, k) SELECT g, avgMerge(st) AS v FROM states GROUP BY g
