# A coordinator and five sites. Each sees only its own directory under run/, which prepare.sh creates.
x-party: &party
  build: {context: ../.., dockerfile: examples/deploy/Dockerfile}
  user: ${OWNER:?set OWNER to the owner of run/, as uid:gid}
  init: true
  restart: on-failure:5

services:
  coordinator:
    <<: *party
    command: [serve, coordinator.yaml, --set, network.ip=0.0.0.0]
    volumes: [./run/coordinator:/data]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client as h, ssl;
          c = h.HTTPSConnection('localhost:8443', context=ssl.create_default_context(cafile='ca.pem'));
          c.request('GET', '/health');
          assert c.getresponse().status == 200
      start_period: 60s
  hospital-0:
    <<: *party
    command: &join [join, "wss://coordinator:8443"]
    volumes: [./run/hospital-0:/data]
  hospital-1: {<<: *party, command: *join, volumes: ["./run/hospital-1:/data"]}
  hospital-2: {<<: *party, command: *join, volumes: ["./run/hospital-2:/data"]}
  hospital-3: {<<: *party, command: *join, volumes: ["./run/hospital-3:/data"]}
  hospital-4: {<<: *party, command: *join, volumes: ["./run/hospital-4:/data"]}
