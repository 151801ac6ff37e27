-- Our versions of the Nexmark benchmark's queries that read one stream, in the form of sql/cases.
-- bid has auction, bidder, price, channel, url, date_time and extra. side_input has key and value.

-- # q0: pass through
SELECT auction, bidder, price, date_time, extra FROM bid

-- # q1: convert the currency
SELECT auction, bidder, 0.908 * price AS price, date_time, extra FROM bid

-- # q2: select some auctions
SELECT auction, price FROM bid WHERE auction % 123 = 0

-- # q5: the auctions with the most bids in the last ten seconds
SELECT window_end, auction, count(*) AS bids FROM bid
GROUP BY auction, HOP(date_time, INTERVAL 2 SECOND, INTERVAL 10 SECOND)
QUALIFY bids = max(bids) OVER (PARTITION BY window_end)
-- same as:
SELECT time_bucket(INTERVAL 2 SECOND, date_time) + to_seconds(2 * i) AS window_end, auction, count(*) AS bids FROM bid, range(1, 6) r(i)
GROUP BY auction, window_end QUALIFY bids = max(bids) OVER (PARTITION BY window_end)

-- # q7: the highest bids of each ten seconds
SELECT auction, price, bidder, date_time, extra FROM TUMBLE(bid, date_time, INTERVAL 10 SECOND)
QUALIFY price = max(price) OVER (PARTITION BY window_start)
-- same as:
SELECT auction, price, bidder, date_time, extra FROM bid
QUALIFY price = max(price) OVER (PARTITION BY time_bucket(INTERVAL 10 SECOND, date_time))

-- # q11: bids in each bidder's sessions
SELECT bidder, count(*) AS bids, window_start, window_end FROM bid GROUP BY bidder, SESSION(date_time, INTERVAL 10 SECOND)
-- same as:
WITH gaps AS (SELECT *, date_time - lag(date_time) OVER (PARTITION BY bidder ORDER BY date_time) AS gap FROM bid),
numbered AS (SELECT *, count(*) FILTER (gap > INTERVAL 10 SECOND) OVER (PARTITION BY bidder ORDER BY date_time) AS n FROM gaps)
SELECT bidder, count(*) AS bids, min(date_time) AS window_start, max(date_time) + INTERVAL 10 SECOND AS window_end FROM numbered GROUP BY bidder, n

-- # q13: join a table that does not grow
SELECT auction, bidder, price, date_time, value FROM bid JOIN side_input ON auction % 10 = key

-- # q14: compute and filter
SELECT auction, bidder, 0.908 * price AS euros,
       CASE WHEN hour(date_time) BETWEEN 8 AND 18 THEN 'day' WHEN hour(date_time) NOT BETWEEN 7 AND 19 THEN 'night' ELSE 'other' END AS part_of_day,
       date_time, extra, length(extra) - length(replace(extra, 'c', '')) AS cs
FROM bid WHERE euros > 1000000 AND euros < 50000000

-- # q15: bids, bidders and auctions by day and price band
SELECT strftime(date_time, '%Y-%m-%d') AS day, count(*) AS bids,
       count(*) FILTER (price < 10000) AS low_bids, count(*) FILTER (price >= 10000 AND price < 1000000) AS middle_bids, count(*) FILTER (price >= 1000000) AS high_bids,
       count(DISTINCT bidder) AS bidders, count(DISTINCT bidder) FILTER (price < 10000) AS low_bidders,
       count(DISTINCT bidder) FILTER (price >= 10000 AND price < 1000000) AS middle_bidders, count(DISTINCT bidder) FILTER (price >= 1000000) AS high_bidders,
       count(DISTINCT auction) AS auctions, count(DISTINCT auction) FILTER (price < 10000) AS low_auctions,
       count(DISTINCT auction) FILTER (price >= 10000 AND price < 1000000) AS middle_auctions, count(DISTINCT auction) FILTER (price >= 1000000) AS high_auctions
FROM bid GROUP BY day

-- # q16: the same by channel, with the latest minute
SELECT channel, strftime(date_time, '%Y-%m-%d') AS day, max(strftime(date_time, '%H:%M')) AS minute, count(*) AS bids,
       count(*) FILTER (price < 10000) AS low_bids, count(*) FILTER (price >= 10000 AND price < 1000000) AS middle_bids, count(*) FILTER (price >= 1000000) AS high_bids,
       count(DISTINCT bidder) AS bidders, count(DISTINCT bidder) FILTER (price < 10000) AS low_bidders,
       count(DISTINCT bidder) FILTER (price >= 10000 AND price < 1000000) AS middle_bidders, count(DISTINCT bidder) FILTER (price >= 1000000) AS high_bidders,
       count(DISTINCT auction) AS auctions, count(DISTINCT auction) FILTER (price < 10000) AS low_auctions,
       count(DISTINCT auction) FILTER (price >= 10000 AND price < 1000000) AS middle_auctions, count(DISTINCT auction) FILTER (price >= 1000000) AS high_auctions
FROM bid GROUP BY channel, day

-- # q17: each auction's bids by day
SELECT auction, strftime(date_time, '%Y-%m-%d') AS day, count(*) AS bids,
       count(*) FILTER (price < 10000) AS low_bids, count(*) FILTER (price >= 10000 AND price < 1000000) AS middle_bids, count(*) FILTER (price >= 1000000) AS high_bids,
       min(price) AS least, max(price) AS most, avg(price) AS mean, sum(price) AS total
FROM bid GROUP BY auction, day

-- # q18: each bidder's last bid in each auction
FROM bid QUALIFY row_number() OVER (PARTITION BY bidder, auction ORDER BY date_time DESC) = 1
-- same as:
FROM bid QUALIFY row_number() OVER (PARTITION BY bidder, auction ORDER BY date_time DESC, rowid) = 1

-- # q19: each auction's ten highest bids
FROM (SELECT *, row_number() OVER (PARTITION BY auction ORDER BY price DESC) AS place FROM bid) WHERE place <= 10
-- same as:
FROM (SELECT *, row_number() OVER (PARTITION BY auction ORDER BY price DESC, rowid) AS place FROM bid) WHERE place <= 10

-- # q21: a channel's number, by name or from the URL
SELECT auction, bidder, price, channel,
       coalesce(MAP {'apple': '0', 'google': '1', 'facebook': '2', 'baidu': '3'}[lower(channel)], nullif(regexp_extract(url, '[&?]channel_id=([^&]*)', 1), '')) AS channel_id
FROM bid WHERE channel_id IS NOT NULL

-- # q22: the folders of the URL
SELECT auction, bidder, price, channel, split_part(url, '/', 4) AS dir1, split_part(url, '/', 5) AS dir2, split_part(url, '/', 6) AS dir3 FROM bid
