-- State and Merge, with answers recorded from ClickHouse 26.11.
-- suite: clickhouse

-- # o087_sumMerge_of_sumState
-- states: SELECT g, k, sumState(x) AS st FROM events GROUP BY g, k
SELECT g, sumMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 41, "north": -59, "south": 272, "void": null, "west": 86}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumState(x) AS st FROM events GROUP BY g, k) SELECT g, sumMerge(st) AS v FROM states GROUP BY g

-- # o088_countMerge_of_countState
-- states: SELECT g, k, countState(x) AS st FROM events GROUP BY g, k
SELECT g, countMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 39, "north": 45, "south": 53, "void": 0, "west": 52}
-- note: ClickHouse ran WITH states AS (SELECT g, k, countState(x) AS st FROM events GROUP BY g, k) SELECT g, countMerge(st) AS v FROM states GROUP BY g

-- # o089_avgMerge_of_avgState
-- states: SELECT g, k, avgState(y) AS st FROM events GROUP BY g, k
SELECT g, avgMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 3.3227272727272728, "north": 2.3617021276595747, "south": 2.4313725490196076, "void": 3.0462962962962963, "west": 4.222222222222222}
-- note: ClickHouse ran WITH states AS (SELECT g, k, avgState(y) AS st FROM events GROUP BY g, k) SELECT g, avgMerge(st) AS v FROM states GROUP BY g

-- # o090_minMerge_of_minState
-- states: SELECT g, k, minState(s) AS st FROM events GROUP BY g, k
SELECT g, minMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": "ash", "north": "birch", "south": "cedar", "void": "birch", "west": "ash"}
-- note: ClickHouse ran WITH states AS (SELECT g, k, minState(s) AS st FROM events GROUP BY g, k) SELECT g, minMerge(st) AS v FROM states GROUP BY g

-- # o091_arg_maxMerge_of_arg_maxState
-- states: SELECT g, k, arg_maxState(x, u) AS st FROM events GROUP BY g, k
SELECT g, arg_maxMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 17, "north": 1, "south": 18, "void": null, "west": 2}
-- note: ClickHouse ran WITH states AS (SELECT g, k, argMaxState(x, u) AS st FROM events GROUP BY g, k) SELECT g, argMaxMerge(st) AS v FROM states GROUP BY g

-- # o092_listMerge_of_listState
-- states: SELECT g, k, listState(u) AS st FROM events GROUP BY g, k
SELECT g, listMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": [901, 700, 779, 876, 165, 203, 516, 197, 19, 813, 515, 789, 514, 154, 461, 596, 871, 747, 91, 888, 807, 316, 13, 308, 14, 361, 765, 354, 430, 297, 370, 716, 207, 994, 218, 498, 645, 296, 908, 109, 880, 353, 295, 244, 553, 641, 979, 540, 79, 919, 359, 239, 966, 852, 424, 450, 281, 754, 76, 670], "north": [617, 42, 960, 365, 222, 155, 489, 915, 160, 816, 420, 399, 594, 833, 990, 459, 127, 741, 983, 200, 508, 519, 206, 991, 120, 680, 250, 570, 672, 724, 375, 840, 294, 336, 942, 326, 554, 866, 688, 826, 153, 158, 264, 240, 315, 705, 796, 678, 142, 145, 130, 104, 593, 292, 152, 90, 581, 710, 303, 338], "south": [849, 497, 870, 562, 405, 38, 941, 116, 171, 693, 88, 929, 321, 112, 500, 574, 229, 341, 687, 806, 910, 583, 790, 889, 23, 320, 707, 342, 718, 402, 9, 548, 108, 745, 699, 11, 733, 934, 390, 912, 284, 914, 478, 712, 243, 248, 468, 92, 714, 115, 589, 170, 446, 128, 526, 703, 228, 658, 202, 857], "void": [232, 555, 810, 782, 50, 634, 273, 917, 151, 502, 68, 791, 726, 846, 166, 319, 149, 484, 75, 543, 909, 433, 304, 242, 221, 785, 471, 903, 454, 531, 86, 878, 368, 265, 6, 577, 480, 293, 106, 117, 955, 210, 417, 82, 485, 773, 918, 573, 879, 656, 329, 740, 475, 537, 928, 624, 692, 885, 45, 894], "west": [582, 629, 133, 935, 85, 211, 65, 899, 619, 174, 572, 53, 576, 509, 757, 719, 838, 845, 177, 381, 161, 325, 291, 419, 923, 623, 685, 993, 981, 34, 875, 771, 538, 369, 580, 236, 677, 385, 421, 178, 980, 529, 436, 322, 600, 601, 189, 579, 682, 674, 927, 435, 146, 443, 173, 183, 940, 646, 83, 58]}
-- unordered: true
-- note: ClickHouse ran WITH states AS (SELECT g, k, groupArrayState(u) AS st FROM events GROUP BY g, k) SELECT g, groupArrayMerge(st) AS v FROM states GROUP BY g

-- # o093_var_sampMerge_of_var_sampState
-- states: SELECT g, k, var_sampState(y) AS st FROM events GROUP BY g, k
SELECT g, var_sampMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 55.040909090909096, "north": 60.02665356151711, "south": 45.46019607843137, "void": 48.129891684136965, "west": 55.8624213836478}
-- note: ClickHouse ran WITH states AS (SELECT g, k, varSampState(y) AS st FROM events GROUP BY g, k) SELECT g, varSampMerge(st) AS v FROM states GROUP BY g

-- # o094_quantileMerge_of_quantileState
-- states: SELECT g, k, quantileState(0.75)(x) AS st FROM events GROUP BY g, k
SELECT g, quantileMerge(0.75)(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 7, "north": 7, "south": 14, "void": null, "west": 10}
-- note: ClickHouse ran WITH states AS (SELECT g, k, quantileExactWeightedState(0.75)(x, 1) AS st FROM events GROUP BY g, k) SELECT g, quantileExactWeightedMerge(0.75)(st) AS v FROM states GROUP BY g

-- # o095_sumIfMerge_of_sumIfState
-- states: SELECT g, k, sumIfState(x, c) AS st FROM events GROUP BY g, k
SELECT g, sumIfMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 41, "north": -61, "south": 153, "void": null, "west": 62}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumIfState(x, c) AS st FROM events GROUP BY g, k) SELECT g, sumIfMerge(st) AS v FROM states GROUP BY g

-- # o096_sumMergeIf_of_sumState
-- states: SELECT g, k, sumState(x) AS st FROM events GROUP BY g, k
SELECT g, sumMergeIf(st, k > 4) AS v FROM states GROUP BY g
-- result:
-- {"east": 36, "north": -15, "south": 139, "void": null, "west": 82}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumState(x) AS st FROM events GROUP BY g, k) SELECT g, sumMergeIf(st, k > 4) AS v FROM states GROUP BY g

-- # o097_avgIfMergeIf_of_avgIfState
-- states: SELECT g, k, avgIfState(y, c) AS st FROM events GROUP BY g, k
SELECT g, avgIfMergeIf(st, k < 5) AS v FROM states GROUP BY g
-- result:
-- {"east": 3.4583333333333335, "north": 2.909090909090909, "south": 7.15625, "void": null, "west": 2.875}
-- note: ClickHouse ran WITH states AS (SELECT g, k, avgIfState(y, c) AS st FROM events GROUP BY g, k) SELECT g, avgIfMergeIf(st, k < 5) AS v FROM states GROUP BY g

-- # o098_sumDistinctMerge_of_sumDistinctState
-- states: SELECT g, k, sumDistinctState(x) AS st FROM events GROUP BY g, k
SELECT g, sumDistinctMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 56, "north": 23, "south": 92, "void": null, "west": 65}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumDistinctState(x) AS st FROM events GROUP BY g, k) SELECT g, sumDistinctMerge(st) AS v FROM states GROUP BY g

-- # o099_sumForEachMerge_of_sumForEachState
-- states: SELECT g, k, sumForEachState(xs) AS st FROM events GROUP BY g, k
SELECT g, sumForEachMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": [29, 57], "north": [28, 38, 18], "south": [72, 59, 9, 7], "void": [], "west": [59, 60, 46, 6, 19]}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumForEachState(xs) AS st FROM events GROUP BY g, k) SELECT g, sumForEachMerge(st) AS v FROM states GROUP BY g

-- # o100_sumMapMerge_of_sumMapState
-- states: SELECT g, k, sumMapState(m) AS st FROM events GROUP BY g, k
SELECT g, sumMapMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": {"cpu": 19, "disk": -1, "east": 59, "mem": 71, "net": 13}, "north": {"cpu": 39, "disk": 16, "mem": 29, "net": 8, "north": 29}, "south": {"cpu": 30, "disk": 23, "mem": 16, "net": 38, "south": 10}, "void": {}, "west": {"cpu": 25, "disk": 20, "mem": 38, "net": 43, "west": 35}}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumMapState(m) AS st FROM events GROUP BY g, k) SELECT g, sumMapMerge(st) AS v FROM states GROUP BY g

-- # o101_sum_of_sumSimpleState
-- states: SELECT g, k, sumSimpleState(x) AS st FROM events GROUP BY g, k
SELECT g, sum(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 41, "north": -59, "south": 272, "void": null, "west": 86}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumSimpleState(x) AS st FROM events GROUP BY g, k) SELECT g, sum(st) AS v FROM states GROUP BY g

-- # o102_avgMerge_of_avgMergeState_of_avgState
-- states: SELECT g, k, avgState(x) AS st FROM events GROUP BY g, k
SELECT g, avgMerge(st2) AS v FROM (SELECT g, k % 2 AS h, avgMergeState(st) AS st2 FROM states GROUP BY g, h) AS halves GROUP BY g
-- result:
-- {"east": 1.0512820512820513, "north": -1.3111111111111111, "south": 5.132075471698113, "void": null, "west": 1.6538461538461537}
-- note: ClickHouse ran WITH states AS (SELECT g, k, avgState(x) AS st FROM events GROUP BY g, k) SELECT g, avgMerge(st2) AS v FROM (SELECT g, k % 2 AS h, avgMergeState(st) AS st2 FROM states GROUP BY g, h) AS halves GROUP BY g

-- # o119_sumMerge_of_sumIfState
-- states: SELECT g, k, sumIfState(x, c) AS st FROM events GROUP BY g, k
SELECT g, sumMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 41, "north": -61, "south": 153, "void": null, "west": 62}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumIfState(x, c) AS st FROM events GROUP BY g, k) SELECT g, sumIfMerge(st) AS v FROM states GROUP BY g
-- note: ClickHouse refuses fMerge over an fIfState, though the bytes match; recorded with fIfMerge

-- # o120_quantileMerge_of_quantileState
-- states: SELECT g, k, quantileState(0.9)(u) AS st FROM events GROUP BY g, k
SELECT g, quantileMerge(0.25)(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 244, "north": 206, "south": 228, "void": 232, "west": 189}
-- note: ClickHouse ran WITH states AS (SELECT g, k, quantileExactWeightedState(0.9)(assumeNotNull(u), 1) AS st FROM events GROUP BY g, k) SELECT g, quantileExactWeightedMerge(0.25)(st) AS v FROM states GROUP BY g
-- note: ClickHouse merges at another level only over non-Nullable arguments; recorded with those

-- # d009_sumMerge_of_sumStateIf
-- states: SELECT g, k, sumStateIf(x, c) AS st FROM events GROUP BY g, k
SELECT g, sumMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 41, "north": -61, "south": 153, "void": null, "west": 62}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumIfState(x, c) AS st FROM events GROUP BY g, k) SELECT g, sumIfMerge(st) AS v FROM states GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d014_sumMergeOrNull_of_sumState
-- states: SELECT g, k, sumState(x) AS st FROM events GROUP BY g, k
SELECT g, sumMergeOrNull(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 41, "north": -59, "south": 272, "void": null, "west": 86}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumState(x) AS st FROM events GROUP BY g, k) SELECT g, sumMerge(st) AS v FROM states GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d015_sumMerge_of_sumArrayState
-- states: SELECT g, k, sumArrayState(xs) AS st FROM events GROUP BY g, k
SELECT g, sumMerge(st) AS v FROM states GROUP BY g
-- result:
-- {"east": 86, "north": 84, "south": 147, "void": null, "west": 190}
-- note: ClickHouse ran WITH states AS (SELECT g, k, sumArrayState(xs) AS st FROM events GROUP BY g, k) SELECT g, sumArrayMerge(st) AS v FROM states GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query
