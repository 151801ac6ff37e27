"""Schemas: inferring column types from records, and converting values to them without loss."""
