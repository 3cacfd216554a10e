"""Alembic's autogenerate, for an application that has no models."""

import sqlalchemy
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations


def autogenerate_and_upgrade(url, *, then_downgrade=False, **options):
    """Write the migration that Alembic would, run it, and return its code."""
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        context = MigrationContext.configure(connection, opts=options)
        migration = produce_migrations(context, sqlalchemy.MetaData())
        code = render_python_code(migration.upgrade_ops)
        if then_downgrade:
            code += f"\n    {render_python_code(migration.downgrade_ops)}"
        exec(f"if True:\n    {code}", {"op": Operations(context), "sa": sqlalchemy})
    return code
