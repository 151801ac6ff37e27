CREATE TABLE things (
    id int PRIMARY KEY, price numeric(10, 2) NOT NULL, free numeric, day date, clock time(3), fine_clock time,
    moment timestamp(3), fine_moment timestamp, zoned timestamptz, zoned_clock timetz, span interval, code uuid,
    doc jsonb, data bytea, prices numeric(5, 1)[], ratio float8, is_on boolean, note text
);
ALTER TABLE things ALTER note SET STORAGE EXTERNAL, ALTER data SET STORAGE EXTERNAL;
INSERT INTO things VALUES
    (1, -12.5, 3.14159, '2026-02-03', '04:05:06.789', '23:59:59.999999', '2026-02-03 04:05:06.789',
     '1969-12-31 23:59:59.000001', '2026-02-03 04:05:06.789012+02', '04:05:06+00', '36:00:01.5',
     'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{"a": [1, 2]}', '\x00ff5c', '{1.5,NULL,-0.1}', 0.1, true, 'é'),
    (2, 1.28, -200, '1900-01-01', NULL, NULL, '-infinity', 'infinity', 'infinity', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
