from tools.fake_sweep import fake, saved  # noqa: F401  # fixtures
