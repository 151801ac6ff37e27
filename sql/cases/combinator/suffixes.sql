-- Aggregates with suffixes, with answers recorded from ClickHouse 26.11.
-- suite: clickhouse

-- # o001_sumIf
SELECT g, sumIf(x, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 41, "north": -61, "south": 153, "void": null, "west": 62}

-- # o002_sumIf
SELECT g, sumIf(y, k > 4) AS v FROM events GROUP BY g
-- result:
-- {"east": 76.5, "north": 44.5, "south": 24.25, "void": 71.75, "west": 146.25}

-- # o003_countIf
SELECT g, countIf(c) AS v FROM events GROUP BY g
-- result:
-- {"east": 29, "north": 28, "south": 24, "void": 0, "west": 28}

-- # o004_countIf
SELECT g, countIf(x, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 18, "north": 20, "south": 21, "void": 0, "west": 25}

-- # o005_avgIf
SELECT g, avgIf(y, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 1.93, "north": 2.0357142857142856, "south": 3.1052631578947367, "void": null, "west": 4.49}

-- # o006_minIf
SELECT g, minIf(s, c) AS v FROM events GROUP BY g
-- result:
-- {"east": "ash", "north": "birch", "south": "cedar", "void": null, "west": "ash"}

-- # o007_maxIf
SELECT g, maxIf(x, NOT c) AS v FROM events GROUP BY g
-- result:
-- {"east": 17, "north": 18, "south": 17, "void": null, "west": 16}

-- # o008_arg_maxIf
SELECT g, arg_maxIf(s, u, c) AS v FROM events GROUP BY g
-- result:
-- {"east": "oak", "north": "birch", "south": "pine", "void": null, "west": "cedar"}
-- note: ClickHouse ran SELECT g, argMaxIf(s, u, c) AS v FROM events GROUP BY g

-- # o009_firstIf
SELECT g, firstIf(k, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 8, "north": 0, "south": 2, "void": null, "west": 6}
-- note: ClickHouse ran SELECT g, anyIf(k, c) AS v FROM events GROUP BY g
-- note: the answer depends on the order of arrival

-- # o010_listIf
SELECT g, listIf(u, k = 3) AS v FROM events GROUP BY g
-- result:
-- {"east": [813, 515, 789, 514, 154, 461, 596, 871], "north": [990, 459, 127, 741], "south": [910, 583, 790, 889, 23, 320], "void": [210, 417, 82, 485, 773, 918], "west": [177, 381, 161, 325, 291, 419]}
-- note: ClickHouse ran SELECT g, groupArrayIf(u, k = 3) AS v FROM events GROUP BY g
-- note: the answer depends on the order of arrival

-- # o011_string_aggIf
SELECT g, string_aggIf(s, ',', c) AS v FROM events GROUP BY g
-- result:
-- {"east": "fir,cedar,oak,birch,birch,fir,ash,birch,ash,oak,fir,elm,fir,ash,cedar,oak,elm,oak,fir,elm,oak,cedar,fir,cedar,ash,oak,ash,oak,oak", "north": "fir,birch,elm,cedar,elm,fir,oak,birch,birch,fir,oak,elm,birch,oak,oak,elm,cedar,pine,elm,pine,pine,fir,elm,elm,oak,birch,birch,cedar", "south": "fir,elm,cedar,elm,oak,fir,cedar,oak,yew,pine,pine,cedar,fir,pine,oak,cedar,cedar,pine,pine,fir,yew,oak,elm,pine", "void": null, "west": "oak,fir,elm,fir,birch,elm,elm,birch,birch,cedar,ash,cedar,birch,elm,cedar,fir,elm,cedar,fir,elm,oak,ash,ash,ash,fir,oak,ash,cedar"}
-- note: ClickHouse ran SELECT g, groupConcatIf(',')(s, c) AS v FROM events GROUP BY g
-- note: the answer depends on the order of arrival

-- # o012_medianIf
SELECT g, medianIf(y, c) AS v FROM events GROUP BY g
-- result:
-- {"east": -1, "north": 3, "south": 4.75, "void": null, "west": 5}
-- note: ClickHouse ran SELECT g, quantileExactInclusiveIf(y, c) AS v FROM events GROUP BY g

-- # o013_quantile
SELECT g, quantile(0.9)(x) AS v FROM events GROUP BY g
-- result:
-- {"east": 15, "north": 15, "south": 17, "void": null, "west": 16}
-- note: ClickHouse ran SELECT g, quantileExactWeighted(0.9)(x, 1) AS v FROM events GROUP BY g

-- # o014_quantileIf
SELECT g, quantileIf(0.25)(y, c) AS v FROM events GROUP BY g
-- result:
-- {"east": -4.5, "north": -6.75, "south": -3.5, "void": null, "west": -1.25}
-- note: ClickHouse ran SELECT g, quantileExactWeightedIf(0.25)(y, 1, c) AS v FROM events GROUP BY g

-- # o015_stddev_sampIf
SELECT g, stddev_sampIf(y, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 7.160190872688614, "north": 8.165968143109897, "south": 6.903257981578982, "void": null, "west": 7.943314799251003}
-- note: ClickHouse ran SELECT g, stddevSampIf(y, c) AS v FROM events GROUP BY g

-- # o016_approx_count_distinctIf
SELECT g, approx_count_distinctIf(g, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 1, "north": 1, "south": 1, "void": 0, "west": 1}
-- note: ClickHouse ran SELECT g, uniqExactIf(g, c) AS v FROM events GROUP BY g

-- # o017_SUMIf
SELECT g, SUMIf(x, k < 3) AS v FROM events GROUP BY g
-- result:
-- {"east": -7, "north": -27, "south": 73, "void": null, "west": -5}

-- # o018_sumArray
SELECT g, sumArray(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": 86, "north": 84, "south": 147, "void": null, "west": 190}

-- # o019_countArray
SELECT g, countArray(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": 75, "north": 79, "south": 114, "void": 0, "west": 132}

-- # o020_avgArray
SELECT g, avgArray(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": 1.1466666666666667, "north": 1.0632911392405062, "south": 1.2894736842105263, "void": null, "west": 1.4393939393939394}

-- # o021_maxArray
SELECT g, maxArray([x, k]) AS v FROM events GROUP BY g
-- result:
-- {"east": 18, "north": 18, "south": 18, "void": 9, "west": 18}

-- # o022_medianArray
SELECT g, medianArray(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": 1, "north": 1, "south": 2, "void": null, "west": 2}
-- note: ClickHouse ran SELECT g, quantileExactInclusiveArray(xs) AS v FROM events GROUP BY g

-- # o023_listArray
SELECT g, listArray([k, u]) AS v FROM events GROUP BY g
-- result:
-- {"east": [8, 207, 1, 852, 6, 13, 4, 244, 8, 994, 5, 747, 2, 908, 3, 813, 9, 901, 4, 553, 8, 218, 7, 540, 0, 765, 9, 700, 9, 779, 6, 308, 3, 515, 3, 789, 8, 498, 0, 354, 1, 424, 5, 91, 7, 79, 4, 641, 1, 450, 3, 514, 1, 281, 0, 430, 1, 754, 7, 919, 5, 888, 2, 109, 2, 880, 5, 807, 9, 876, 5, 316, 3, 154, 9, 165, 6, 14, 3, 461, 3, 596, 7, 359, 0, 297, 1, 76, 9, 203, 3, 871, 9, 516, 2, 353, 4, 979, 2, 295, 8, 645, 0, 370, 9, 197, 8, 296, 1, 670, 7, 239, 7, 966, 0, 716, 6, 361, 9, 19], "north": [8, 155, 0, 554, 2, 705, 4, 617, 9, 593, 5, 158, 9, 292, 8, 489, 5, 264, 1, 680, 8, 915, 9, 152, 7, 294, 9, 90, 3, 990, 6, 983, 4, 42, 6, 200, 0, 866, 6, 508, 9, 581, 6, 519, 2, 796, 2, 678, 1, 250, 6, 206, 8, 160, 7, 336, 7, 942, 2, 142, 4, 960, 0, 688, 0, 826, 2, 145, 9, 710, 1, 570, 1, 672, 8, 816, 8, 420, 2, 130, 0, 153, 5, 240, 7, 326, 4, 365, 2, 104, 8, 399, 5, 315, 1, 724, 3, 459, 8, 594, 8, 833, 9, 303, 1, 375, 6, 991, 6, 120, 4, 222, 1, 840, 3, 127, 9, 338, 3, 741], "south": [2, 468, 8, 707, 8, 342, 3, 910, 9, 284, 5, 108, 6, 849, 9, 914, 9, 478, 9, 712, 3, 583, 1, 116, 2, 92, 4, 500, 2, 714, 1, 171, 6, 497, 0, 228, 6, 870, 6, 562, 1, 693, 5, 745, 0, 658, 5, 699, 8, 718, 3, 790, 9, 243, 5, 11, 1, 88, 2, 115, 3, 889, 2, 589, 7, 128, 5, 733, 7, 526, 2, 170, 4, 574, 4, 229, 3, 23, 1, 929, 0, 202, 2, 446, 4, 341, 4, 687, 8, 402, 0, 857, 4, 806, 6, 405, 8, 9, 1, 321, 8, 548, 5, 934, 6, 38, 5, 390, 1, 112, 9, 248, 3, 320, 5, 912, 7, 703, 6, 941], "void": [6, 86, 4, 75, 7, 232, 2, 726, 9, 537, 6, 878, 3, 210, 7, 555, 5, 573, 9, 928, 8, 221, 2, 846, 5, 879, 2, 166, 5, 656, 8, 785, 9, 624, 2, 319, 8, 471, 7, 810, 5, 329, 7, 782, 6, 368, 6, 265, 1, 917, 4, 543, 9, 692, 3, 417, 1, 151, 9, 885, 8, 903, 4, 909, 8, 454, 6, 6, 2, 149, 3, 82, 0, 293, 5, 740, 1, 502, 6, 577, 0, 106, 6, 480, 8, 531, 4, 433, 0, 117, 3, 485, 5, 475, 7, 50, 7, 634, 3, 773, 1, 68, 1, 791, 9, 45, 3, 918, 7, 273, 0, 955, 9, 894, 4, 304, 4, 242, 2, 484], "west": [0, 899, 6, 582, 6, 629, 9, 576, 1, 980, 2, 435, 6, 133, 8, 189, 1, 529, 1, 436, 5, 923, 5, 623, 8, 579, 5, 685, 2, 146, 3, 177, 5, 993, 6, 935, 6, 85, 2, 443, 4, 940, 0, 619, 9, 509, 5, 981, 3, 381, 9, 757, 3, 161, 2, 173, 0, 174, 9, 719, 7, 538, 4, 646, 8, 682, 7, 369, 2, 183, 3, 325, 7, 580, 7, 236, 7, 677, 7, 385, 5, 34, 3, 291, 0, 572, 6, 211, 9, 838, 9, 845, 0, 53, 3, 419, 7, 421, 4, 83, 7, 178, 1, 322, 1, 600, 5, 875, 4, 58, 8, 674, 5, 771, 1, 601, 6, 65, 8, 927]}
-- note: ClickHouse ran SELECT g, groupArrayArray([k, u]) AS v FROM events GROUP BY g
-- note: the answer depends on the order of arrival

-- # o024_sumForEach
SELECT g, sumForEach(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": [29, 57], "north": [28, 38, 18], "south": [72, 59, 9, 7], "void": [], "west": [59, 60, 46, 6, 19]}

-- # o025_countForEach
SELECT g, countForEach(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": [43, 32], "north": [40, 31, 8], "south": [49, 42, 16, 7], "void": [], "west": [48, 44, 18, 14, 8]}

-- # o026_minForEach
SELECT g, minForEach(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": [-4, -3], "north": [-4, -4, -3], "south": [-4, -4, -4, -3], "void": [], "west": [-4, -4, -3, -4, -3]}

-- # o027_avgForEach
SELECT g, avgForEach([x, k]) AS v FROM events GROUP BY g
-- result:
-- {"east": [1.0512820512820513, 4.616666666666666], "north": [-1.3111111111111111, 4.783333333333333], "south": [5.132075471698113, 4.466666666666667], "void": [null, 4.85], "west": [1.6538461538461537, 4.7]}

-- # o028_listForEach
SELECT g, listForEach(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": [[0, -1, -3, 0, 3, 1, -3, 0, 0, 0, 0, 1, 0, 6, 0, -4, 6, 0, -4, 6, 0, 0, 4, 0, 0, 0, -1, 0, 0, 5, -4, -2, 2, 0, 0, 5, 4, -2, 0, 0, 6, 1, 3], [2, 2, -3, 6, 2, 2, 2, 2, 2, 1, 2, 1, 2, 3, 2, 2, 2, 2, -1, -3, 2, 2, 3, 3, 2, 2, 6, 6, 2, 2, -2, -1]], "north": [[-2, 0, -3, 3, 1, -2, -1, 5, 1, 6, 0, -1, 1, -3, -1, 1, 3, 3, 2, 4, 1, -4, 1, 1, 1, 4, -1, 1, 1, 0, 1, 0, 2, 0, 1, 1, 1, 1, -2, 1], [-3, -4, 2, 2, -4, 4, 3, 2, 3, 2, -3, 3, 3, 2, -4, 2, 2, 2, 2, 3, 2, 2, 2, 2, 0, 1, 2, 2, 2, 2, 2], [4, 4, 4, -3, 0, 4, -1, 6]], "south": [[3, -3, 0, 2, 2, 0, 0, 1, 6, 2, -3, 5, 0, 2, 2, 1, 3, 5, 2, 6, 3, 1, 4, 0, 1, 0, 4, 0, 2, -4, 0, 2, -1, 0, 2, 5, 2, 4, 2, -1, 2, -1, 2, -1, 5, -4, 0, 5, 2], [5, -4, -2, 2, 5, 3, -2, 1, -2, 0, -4, 2, 2, -1, 6, 2, 4, -4, 6, -2, 0, -2, -2, 6, 2, 5, 6, 2, 2, -4, 2, -2, 2, 6, 2, 6, 2, 3, 0, 2, 2, 2], [-3, 0, 3, -1, 5, -3, 3, 6, -4, 1, 4, -4, 2, 1, 2, -3], [0, 3, 2, -3, 4, 2, -1]], "void": [], "west": [[3, 0, 2, 2, -3, 0, 3, 3, -4, 1, 4, 6, 3, 1, 6, 3, 3, 4, -3, 5, 5, 0, 1, -1, 3, -2, 3, -3, 3, 3, 2, 3, 3, 1, 2, -4, 4, 3, -3, -4, 3, 3, -3, -3, -4, 1, 1, 3], [2, -3, -2, -4, 3, 6, 2, 2, -3, 5, 4, 2, -2, 2, 2, 2, -3, 5, -2, 5, -4, 2, -3, 2, 1, 3, 2, 3, 2, 2, 6, 5, -2, 0, 2, 5, -4, 2, 2, 5, 3, -1, 2, 2], [1, 5, 5, 6, 5, 1, 5, 3, -1, -3, 5, 5, 1, 2, 0, 5, 2, -1], [2, -3, 4, -4, 4, 5, 3, 2, 1, -2, 0, -4, -2, 0], [6, 6, 0, 4, 5, 2, -1, -3]]}
-- note: ClickHouse ran SELECT g, groupArrayForEach(xs) AS v FROM events GROUP BY g
-- note: the answer depends on the order of arrival

-- # o029_sumOrNull
SELECT g, sumOrNull(x) AS v FROM events GROUP BY g
-- result:
-- {"east": 41, "north": -59, "south": 272, "void": null, "west": 86}

-- # o030_countOrNull
SELECT g, countOrNull(x) AS v FROM events GROUP BY g
-- result:
-- {"east": 39, "north": 45, "south": 53, "void": null, "west": 52}

-- # o031_maxOrNull
SELECT g, maxOrNull(y) AS v FROM events GROUP BY g
-- result:
-- {"east": 14.75, "north": 15, "south": 14.5, "void": 15, "west": 15}

-- # o032_sumOrDefault
SELECT g, sumOrDefault(y) AS v FROM events GROUP BY g
-- result:
-- {"east": 182.75, "north": 111, "south": 124, "void": 164.5, "west": 228}

-- # o033_countOrDefault
SELECT g, countOrDefault(x) AS v FROM events GROUP BY g
-- result:
-- {"east": 39, "north": 45, "south": 53, "void": 0, "west": 52}

-- # o034_minOrDefault
SELECT g, minOrDefault(s) AS v FROM events GROUP BY g
-- result:
-- {"east": "ash", "north": "birch", "south": "cedar", "void": "birch", "west": "ash"}

-- # o035_sumResample
SELECT g, sumResample(0, 10, 2)(y, k) AS v FROM events GROUP BY g
-- result:
-- {"east": [56, 37, 8, 72.5, 9.25], "north": [19.25, 44, -5.25, 22, 31], "south": [75.75, 12.5, 18.75, -11.25, 28.25], "void": [28.5, 31.75, 52.5, 17.25, 34.5], "west": [21.25, 44.75, 62, 80, 20]}

-- # o036_countResample
SELECT g, countResample(0, 14, 3)(k) AS v FROM events GROUP BY g
-- result:
-- {"east": [18, 17, 16, 9, 0], "north": [19, 13, 20, 8, 0], "south": [18, 20, 16, 6, 0], "void": [15, 18, 20, 7, 0], "west": [16, 18, 20, 6, 0]}

-- # o037_avgResample
SELECT g, avgResample(2, 9, 3)(y, k) AS v FROM events GROUP BY g
-- result:
-- {"east": [3.5892857142857144, 4.483333333333333, -2.15], "north": [3.375, 1.5, 0.2916666666666667], "south": [1.7142857142857142, -0.25, 3.0416666666666665], "void": [4.283333333333333, 2.1911764705882355, 2.5833333333333335], "west": [4.653846153846154, 6.3125, 3.5]}

-- # o038_maxResample
SELECT g, maxResample(0, 10, 5)(s, k) AS v FROM events GROUP BY g
-- result:
-- {"east": ["oak", "oak"], "north": ["pine", "pine"], "south": ["yew", "yew"], "void": ["pine", "pine"], "west": ["oak", "oak"]}

-- # o039_countResample
SELECT g, countResample(0, 10, 1)(x, k) AS v FROM events GROUP BY g
-- result:
-- {"east": [0, 4, 5, 5, 3, 4, 4, 4, 5, 5], "north": [4, 4, 5, 2, 4, 3, 6, 4, 9, 4], "south": [4, 6, 7, 4, 6, 6, 7, 3, 4, 6], "void": [0, 0, 0, 0, 0, 0, 0, 0, 0, 0], "west": [4, 6, 5, 4, 2, 7, 7, 6, 5, 6]}

-- # o040_sumDistinct
SELECT g, sumDistinct(x) AS v FROM events GROUP BY g
-- result:
-- {"east": 56, "north": 23, "south": 92, "void": null, "west": 65}

-- # o041_countDistinct
SELECT g, countDistinct(s) AS v FROM events GROUP BY g
-- result:
-- {"east": 6, "north": 6, "south": 6, "void": 6, "west": 6}

-- # o042_avgDistinct
SELECT g, avgDistinct(y) AS v FROM events GROUP BY g
-- result:
-- {"east": 2.6845238095238093, "north": 2.189189189189189, "south": 2.3513513513513513, "void": 2.9244186046511627, "west": 3.9107142857142856}

-- # o043_listDistinct
SELECT g, listDistinct(k) AS v FROM events GROUP BY g
-- result:
-- {"east": [8, 1, 6, 4, 5, 2, 3, 9, 7, 0], "north": [8, 0, 2, 4, 9, 5, 1, 7, 3, 6], "south": [2, 8, 3, 9, 5, 6, 1, 4, 0, 7], "void": [6, 4, 7, 2, 9, 3, 5, 8, 1, 0], "west": [0, 6, 9, 1, 2, 8, 5, 3, 4, 7]}
-- unordered: true
-- note: ClickHouse ran SELECT g, groupArrayDistinct(k) AS v FROM events GROUP BY g

-- # o044_sumMap
SELECT g, sumMap(m) AS v FROM events GROUP BY g
-- result:
-- {"east": {"cpu": 19, "disk": -1, "east": 59, "mem": 71, "net": 13}, "north": {"cpu": 39, "disk": 16, "mem": 29, "net": 8, "north": 29}, "south": {"cpu": 30, "disk": 23, "mem": 16, "net": 38, "south": 10}, "void": {}, "west": {"cpu": 25, "disk": 20, "mem": 38, "net": 43, "west": 35}}

-- # o045_countMap
SELECT g, countMap(m) AS v FROM events GROUP BY g
-- result:
-- {"east": {"cpu": 13, "disk": 8, "east": 16, "mem": 14, "net": 11}, "north": {"cpu": 14, "disk": 11, "mem": 13, "net": 13, "north": 12}, "south": {"cpu": 12, "disk": 15, "mem": 16, "net": 18, "south": 12}, "void": {}, "west": {"cpu": 17, "disk": 12, "mem": 15, "net": 19, "west": 19}}

-- # o046_avgMap
SELECT g, avgMap(m) AS v FROM events GROUP BY g
-- result:
-- {"east": {"cpu": 1.4615384615384615, "disk": -0.125, "east": 3.6875, "mem": 5.071428571428571, "net": 1.1818181818181819}, "north": {"cpu": 2.7857142857142856, "disk": 1.4545454545454546, "mem": 2.230769230769231, "net": 0.6153846153846154, "north": 2.4166666666666665}, "south": {"cpu": 2.5, "disk": 1.5333333333333334, "mem": 1, "net": 2.111111111111111, "south": 0.8333333333333334}, "void": {}, "west": {"cpu": 1.4705882352941178, "disk": 1.6666666666666667, "mem": 2.533333333333333, "net": 2.263157894736842, "west": 1.8421052631578947}}

-- # o047_maxMap
SELECT g, maxMap(m) AS v FROM events GROUP BY g
-- result:
-- {"east": {"cpu": 8, "disk": 7, "east": 9, "mem": 9, "net": 6}, "north": {"cpu": 9, "disk": 7, "mem": 9, "net": 8, "north": 9}, "south": {"cpu": 9, "disk": 9, "mem": 8, "net": 9, "south": 9}, "void": {}, "west": {"cpu": 9, "disk": 8, "mem": 9, "net": 9, "west": 9}}

-- # o048_sumTuple
SELECT g, sumTuple(t) AS v FROM events GROUP BY g
-- result:
-- {"east": [99, 13], "north": [126, 9.5], "south": [120, 10.75], "void": [null, null], "west": [144, -1]}

-- # o049_countTuple
SELECT g, countTuple(t) AS v FROM events GROUP BY g
-- result:
-- {"east": [44, 49], "north": [50, 49], "south": [49, 47], "void": [0, 0], "west": [50, 49]}

-- # o050_avgTuple
SELECT g, avgTuple(t) AS v FROM events GROUP BY g
-- result:
-- {"east": [2.25, 0.2653061224489796], "north": [2.52, 0.19387755102040816], "south": [2.4489795918367347, 0.22872340425531915], "void": [null, null], "west": [2.88, -0.02040816326530612]}

-- # o051_minTuple
SELECT g, minTuple(t) AS v FROM events GROUP BY g
-- result:
-- {"east": [0, -1], "north": [0, -1], "south": [0, -1], "void": [null, null], "west": [0, -1]}

-- # o052_sumArgMin
SELECT g, sumArgMin(y, k) AS v FROM events GROUP BY g
-- result:
-- {"east": 34.5, "north": 33.25, "south": 36.5, "void": -5.5, "west": 1.75}

-- # o053_sumArgMax
SELECT g, sumArgMax(x, k) AS v FROM events GROUP BY g
-- result:
-- {"east": 19, "north": 12, "south": 65, "void": null, "west": 23}

-- # o054_countArgMin
SELECT g, countArgMin(k) AS v FROM events GROUP BY g
-- result:
-- {"east": 6, "north": 5, "south": 4, "void": 4, "west": 5}

-- # o055_avgArgMax
SELECT g, avgArgMax(y, s) AS v FROM events GROUP BY g
-- result:
-- {"east": 5, "north": 4.583333333333333, "south": 0.5357142857142857, "void": 2.9545454545454546, "west": 7.125}

-- # o056_listArgMax
SELECT g, listArgMax(u, k) AS v FROM events GROUP BY g
-- result:
-- {"east": [901, 700, 779, 876, 165, 203, 516, 197, 19], "north": [593, 292, 152, 90, 581, 710, 303, 338], "south": [284, 914, 478, 712, 243, 248], "void": [537, 928, 624, 692, 885, 45, 894], "west": [576, 509, 757, 719, 838, 845]}
-- note: ClickHouse ran SELECT g, groupArrayArgMax(u, k) AS v FROM events GROUP BY g
-- note: the answer depends on the order of arrival

-- # o057_sumSimpleState
SELECT g, sumSimpleState(x) AS v FROM events GROUP BY g
-- result:
-- {"east": 41, "north": -59, "south": 272, "void": null, "west": 86}

-- # o058_maxSimpleState
SELECT g, maxSimpleState(s) AS v FROM events GROUP BY g
-- result:
-- {"east": "oak", "north": "pine", "south": "yew", "void": "pine", "west": "oak"}

-- # o059_sumArrayIf
SELECT g, sumArrayIf(xs, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 29, "north": 48, "south": 62, "void": null, "west": 90}

-- # o060_avgArrayIf
SELECT g, avgArrayIf(xs, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 0.9666666666666667, "north": 1.6551724137931034, "south": 1.7222222222222223, "void": null, "west": 1.6363636363636365}

-- # o061_sumIfArray
SELECT g, sumIfArray(xs, list_transform(xs, lambda e: e > 2)) AS v FROM events GROUP BY g
-- result:
-- {"east": 75, "north": 69, "south": 147, "void": null, "west": 221}
-- note: ClickHouse ran SELECT g, sumIfArray(xs, arrayMap(e -> e > 2, xs)) AS v FROM events GROUP BY g

-- # o062_sumArrayArray
SELECT g, sumArrayArray(xss) AS v FROM events GROUP BY g
-- result:
-- {"east": 87, "north": 167, "south": 118, "void": null, "west": 148}

-- # o063_sumDistinctIf
SELECT g, sumDistinctIf(x, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 38, "north": -12, "south": 70, "void": null, "west": 68}

-- # o064_sumIfDistinct
SELECT g, sumIfDistinct(x, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 38, "north": -12, "south": 70, "void": null, "west": 68}

-- # o065_sumArrayDistinct
SELECT g, sumArrayDistinct(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": 48, "north": 41, "south": 98, "void": null, "west": 120}

-- # o066_sumDistinctArray
SELECT g, sumDistinctArray(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": 11, "north": 11, "south": 11, "void": null, "west": 11}

-- # o067_sumForEachIf
SELECT g, sumForEachIf(xs, c) AS v FROM events GROUP BY g
-- result:
-- {"east": [4, 25], "north": [18, 20, 10], "south": [44, 20, 1, -3], "void": [], "west": [32, 16, 26, 10, 6]}

-- # o068_sumForEachArray
SELECT g, sumForEachArray(xss) AS v FROM events GROUP BY g
-- result:
-- {"east": [64, 5, 18], "north": [63, 54, 50], "south": [46, 52, 20], "void": [], "west": [89, 43, 16]}

-- # o069_sumArrayForEach
SELECT g, sumArrayForEach(xss) AS v FROM events GROUP BY g
-- result:
-- {"east": [66, -5, 26], "north": [71, 60, 36], "south": [65, 21, 32], "void": [null], "west": [99, 24, 25]}

-- # o070_sumMapIf
SELECT g, sumMapIf(m, c) AS v FROM events GROUP BY g
-- result:
-- {"east": {"cpu": 11, "disk": 2, "east": 16, "mem": 34, "net": 3}, "north": {"cpu": 1, "disk": -3, "mem": 20, "net": 9, "north": 15}, "south": {"cpu": 11, "disk": 27, "mem": 33, "net": 2, "south": 2}, "void": {}, "west": {"cpu": 4, "disk": 10, "mem": 27, "net": 22, "west": 15}}

-- # o071_sumTupleIf
SELECT g, sumTupleIf(t, c) AS v FROM events GROUP BY g
-- result:
-- {"east": [42, 3], "north": [61, 2.5], "south": [37, 6.75], "void": [null, null], "west": [67, 2.5]}

-- # o072_countOrNullIf
SELECT g, countOrNullIf(k, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 29, "north": 28, "south": 24, "void": null, "west": 28}

-- # o073_countIfOrNull
SELECT g, countIfOrNull(k, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 29, "north": 28, "south": 24, "void": 0, "west": 28}

-- # o074_sumIfOrDefault
SELECT g, sumIfOrDefault(k, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 145, "north": 132, "south": 111, "void": 0, "west": 142}

-- # o075_avgOrDefaultIf
SELECT g, avgOrDefaultIf(y, k > 6) AS v FROM events GROUP BY g
-- result:
-- {"east": 3.0125, "north": 2.8333333333333335, "south": 2.0357142857142856, "void": 2.325, "west": 4.333333333333333}

-- # o076_sumOrNullOrNull
SELECT g, sumOrNullOrNull(x) AS v FROM events GROUP BY g
-- result:
-- {"east": 41, "north": -59, "south": 272, "void": null, "west": 86}

-- # o077_countOrNullArray
SELECT g, countOrNullArray(xs) AS v FROM events GROUP BY g
-- result:
-- {"east": 75, "north": 79, "south": 114, "void": null, "west": 132}

-- # o078_sumOrNullResample
SELECT g, sumOrNullResample(0, 14, 2)(x, k) AS v FROM events GROUP BY g
-- result:
-- {"east": [-5, -14, 13, 10, 37, null, null], "north": [-7, -26, 4, -25, -5, null, null], "south": [45, 49, 28, 45, 105, null, null], "void": [null, null, null, null, null, null, null], "west": [-16, 29, 71, 9, -7, null, null]}

-- # o079_countResampleIf
SELECT g, countResampleIf(0, 10, 2)(k, c) AS v FROM events GROUP BY g
-- result:
-- {"east": [5, 6, 5, 3, 10], "north": [7, 3, 5, 5, 8], "south": [5, 5, 3, 6, 5], "void": [0, 0, 0, 0, 0], "west": [4, 3, 8, 8, 5]}

-- # o080_countIfResample
SELECT g, countIfResample(0, 10, 2)(c, k) AS v FROM events GROUP BY g
-- result:
-- {"east": [5, 6, 5, 3, 10], "north": [7, 3, 5, 5, 8], "south": [5, 5, 3, 6, 5], "void": [0, 0, 0, 0, 0], "west": [4, 3, 8, 8, 5]}

-- # o081_sumArgMinIf
SELECT g, sumArgMinIf(y, k, c) AS v FROM events GROUP BY g
-- result:
-- {"east": -1, "north": 31.25, "south": 9.5, "void": null, "west": -7.25}

-- # o082_countIfArgMin
SELECT g, countIfArgMin(k > 0, k) AS v FROM events GROUP BY g
-- result:
-- {"east": 0, "north": 0, "south": 0, "void": 0, "west": 0}

-- # o083_maxArrayArgMax
SELECT g, maxArrayArgMax(xs, k) AS v FROM events GROUP BY g
-- result:
-- {"east": 6, "north": 6, "south": 5, "void": null, "west": 5}

-- # o084_sumDistinctArrayIf
SELECT g, sumDistinctArrayIf(xs, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 7, "north": 12, "south": 11, "void": null, "west": 11}

-- # o085_avgArrayArrayIf
SELECT g, avgArrayArrayIf(xss, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 0.8356164383561644, "north": 1, "south": 0.1935483870967742, "void": null, "west": 1.0266666666666666}

-- # o086_sumOrNullResampleIf
SELECT g, sumOrNullResampleIf(0, 10, 5)(x, k, c) AS v FROM events GROUP BY g
-- result:
-- {"east": [11, 30], "north": [-33, -28], "south": [67, 86], "void": [null, null], "west": [-10, 72]}

-- # d001_sumOrDefault
SELECT g, sumOrDefault(x) AS v FROM events GROUP BY g
-- result:
-- {"east": 41, "north": -59, "south": 272, "void": 0, "west": 86}
-- note: ClickHouse ran SELECT g, sumOrDefaultIf(assumeNotNull(x), x IS NOT NULL) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d002_avgOrDefaultIf
SELECT g, avgOrDefaultIf(y, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 1.93, "north": 2.0357142857142856, "south": 3.1052631578947367, "void": 0, "west": 4.49}
-- note: ClickHouse ran SELECT g, avgOrDefaultIf(assumeNotNull(y), ifNull(c, false) AND y IS NOT NULL) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d003_minOrDefaultIf
SELECT g, minOrDefaultIf(s, c) AS v FROM events GROUP BY g
-- result:
-- {"east": "ash", "north": "birch", "south": "cedar", "void": "", "west": "ash"}
-- note: ClickHouse ran SELECT g, minOrDefaultIf(assumeNotNull(s), ifNull(c, false) AND s IS NOT NULL) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d004_sumIfOrDefault
SELECT g, sumIfOrDefault(x, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 41, "north": -61, "south": 153, "void": 0, "west": 62}
-- note: ClickHouse ran SELECT g, sumIfOrDefault(assumeNotNull(x), ifNull(c, false) AND x IS NOT NULL) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d005_avgIfOrDefault
SELECT g, avgIfOrDefault(y, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 1.93, "north": 2.0357142857142856, "south": 3.1052631578947367, "void": 0, "west": 4.49}
-- note: ClickHouse ran SELECT g, avgOrDefaultIf(assumeNotNull(y), ifNull(c, false) AND y IS NOT NULL) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d006_sumResample
SELECT g, sumResample(0, 14, 2)(x, k) AS v FROM events GROUP BY g
-- result:
-- {"east": [-5, -14, 13, 10, 37, null, null], "north": [-7, -26, 4, -25, -5, null, null], "south": [45, 49, 28, 45, 105, null, null], "void": [null, null, null, null, null, null, null], "west": [-16, 29, 71, 9, -7, null, null]}
-- note: ClickHouse ran SELECT g, sumOrNullResample(0, 14, 2)(x, k) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d007_avgResampleIf
SELECT g, avgResampleIf(0, 8, 4)(y, k, c) AS v FROM events GROUP BY g
-- result:
-- {"east": [3.138888888888889, 3.8214285714285716], "north": [4.15, -1.1], "south": [7.428571428571429, 0.8125], "void": [null, null], "west": [1.8214285714285714, 7.711538461538462]}
-- note: ClickHouse ran SELECT g, avgOrNullResampleIf(0, 8, 4)(y, k, c) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d008_sumIfArgMax
SELECT g, sumIfArgMax(u, k < 0, k) AS v FROM events GROUP BY g
-- result:
-- {"east": null, "north": null, "south": null, "void": null, "west": null}
-- note: ClickHouse ran SELECT g, sumOrNullIfArgMax(u, k < 0, k) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d010_sumArgMin
SELECT g, sumArgMin(x, k) AS v FROM events GROUP BY g
-- result:
-- {"east": -5, "north": 25, "south": 0, "void": null, "west": -11}

-- # d011_listIf
SELECT g, listIf(k, c) AS v FROM events GROUP BY g
-- result:
-- {"east": [8, 1, 4, 2, 9, 4, 8, 0, 9, 6, 3, 8, 7, 4, 1, 1, 1, 2, 5, 9, 6, 3, 9, 9, 2, 4, 2, 9, 9], "north": [0, 9, 8, 5, 9, 9, 6, 0, 6, 6, 2, 0, 2, 1, 1, 8, 5, 4, 8, 5, 1, 3, 8, 9, 1, 6, 6, 4], "south": [2, 8, 9, 5, 6, 9, 3, 1, 4, 6, 6, 1, 5, 8, 3, 2, 7, 1, 0, 1, 6, 9, 3, 6], "void": null, "west": [6, 6, 9, 8, 1, 5, 5, 2, 3, 5, 6, 4, 9, 5, 9, 0, 2, 7, 5, 6, 7, 4, 7, 1, 1, 5, 6, 8]}
-- note: ClickHouse ran SELECT g, if(countIf(c) = 0, NULL, CAST(groupArrayIf(k, c) AS Dynamic)) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d012_listDistinct
SELECT g, listDistinct(x) AS v FROM events GROUP BY g
-- result:
-- {"east": [null, 9, -2, 6, 17, -4, 18, -3, 8, 15, 1, 5, 16, 4, 0, -9, 7, -11, -8, 11, -10, -12, 3, -5], "north": [-11, -6, 3, -5, null, 7, -8, 18, 0, -12, 15, -2, -10, 14, 13, 8, -4, 2, 1], "south": [3, 13, null, 7, 11, -12, 5, -4, 9, 15, 18, 16, 12, 0, -7, -3, 17, -6, -5, 6, 4, 14, -2, -8, 1, 8, -9, -11], "void": [null], "west": [-11, 14, -8, 1, -3, 9, -7, 6, 17, 18, -4, null, 4, 2, 10, -1, 16, 13, 12, 3, -2, -5, -10, -9]}
-- unordered: true
-- note: ClickHouse ran SELECT g, arrayMap(e -> e.1, groupArrayDistinct(tuple(x))) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d013_sumForEachOrNullIf
SELECT g, sumForEachOrNullIf(xs, c) AS v FROM events GROUP BY g
-- result:
-- {"east": [4, 25], "north": [18, 20, 10], "south": [44, 20, 1, -3], "void": null, "west": [32, 16, 26, 10, 6]}
-- note: ClickHouse ran SELECT g, if(countIf(c) = 0, NULL, CAST(sumForEachIf(xs, c) AS Dynamic)) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d016_sumif
SELECT g, sumif(x, c) AS v FROM events GROUP BY g
-- result:
-- {"east": 41, "north": -61, "south": 153, "void": null, "west": 62}
-- note: ClickHouse ran SELECT g, sumIf(x, c) AS v FROM events GROUP BY g
-- note: ClickHouse answers this spelling differently; recorded with the equivalent query

-- # d017_sumMap
SELECT g, sumMap(u, g) AS v FROM events GROUP BY g
-- result:
-- {"east": {"east": 29975}, "north": {"north": 28663}, "south": {"south": 29277}, "void": {"void": 29599}, "west": {"west": 29850}}
