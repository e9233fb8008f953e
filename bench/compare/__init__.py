"""Times spinwire beside its peers. From the project's root:

python3 -m bench.compare --help           measures, and then reports
python3 -m bench.compare.report FOLDER    reports again on an earlier run
"""
