"""Everything else is in setup.cfg."""

import setuptools


class Distribution(setuptools.Distribution):
    # An editable install asks for this name, and without it leaves out the data files: lm-eval's .pth file.
    has_data = setuptools.Distribution.has_data_files


setuptools.setup(distclass=Distribution)
