INSERT INTO things (id, price, note, data) VALUES (3, 99999999.99, repeat('x', 2100), repeat('y', 2100)::bytea), (4, 0, NULL, NULL)
UPDATE things SET price = 0.05 WHERE id = 3
UPDATE things SET id = 5 WHERE id = 2
DELETE FROM things WHERE id = 4
