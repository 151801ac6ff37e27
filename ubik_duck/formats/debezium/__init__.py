"""Debezium's change events, as inserts and deletes of a table's rows."""
