CREATE MACRO net(amount) AS amount * 0.8;
CREATE VIEW paid AS
    SELECT o.ts, currency, net(amount) AS net
    FROM 'examples/shop/orders.ndjson' o
    SEMI JOIN 'examples/shop/payments.ndjson' p ON p.order_id = o.id AND p.ts BETWEEN o.ts AND o.ts + INTERVAL 1 HOUR;
CREATE TABLE minutes AS
    SELECT window_start, currency, sum(net) AS net FROM paid GROUP BY currency, TUMBLE(ts, INTERVAL 1 MINUTE);
CREATE TABLE best AS SELECT currency, sum(net) AS net FROM minutes GROUP BY currency ORDER BY net DESC LIMIT 10;
COPY minutes TO 'duckdb://shop.duckdb/minutes';
COPY (FROM paid WHERE net > 10) TO 'large.csv';
FROM best;
