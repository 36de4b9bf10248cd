"""Conversions of what earlier releases stored. No other package knows an earlier format."""

#: Modules that pickles of format 1 name, and whose classes are now attributes of the package.
FORMAT_1_MODULES = ("interactions", "interactions.itoe", "interactions.unibi", "models.novelty")
