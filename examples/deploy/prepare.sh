#!/bin/sh
# Creates a directory for each party under ./run. Real sites generate their own keys.
set -eu
mkdir run
cd run
secagg init coordinator localhost --directory coordinator
for site in 0 1 2 3 4; do
  secagg keygen hospital-$site --key hospital-$site/hospital-$site.key
  secagg init --site hospital-$site --task-arg site=$site --directory hospital-$site
done
secagg roster add hospital-*/*.pub --roster coordinator/roster.yaml
for directory in hospital-*/; do
  cp coordinator/roster.yaml coordinator/ca.pem "$directory"
done
