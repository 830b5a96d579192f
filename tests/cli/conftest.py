from tests.recipes.conftest import as_users_run_them, write

__all__ = ["as_users_run_them", "write"]
