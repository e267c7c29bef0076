"""One offline run on a GPU machine: build, check, sanitise, train and benchmark."""
