"""Modules on disk."""
