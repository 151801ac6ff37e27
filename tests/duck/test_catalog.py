from ubik_duck.duck import catalog


def test_the_aggregates_that_are_known_without_the_catalog_are_as_it_has_them():
    assert {catalog.functions()[name] for name in catalog._AGGREGATES} == {catalog.Function(is_aggregate=True)}
