# Single servers for development, on loopback and without logins. docs/development.md has their URLs.
services:
  etcd:
    image: gcr.io/etcd-development/etcd:v3.5.21
    command:
      - etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://127.0.0.1:2379
      - --auto-compaction-retention=5m
    ports: ["127.0.0.1:2379:2379"]
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      <<: &patience {interval: 2s, timeout: 5s, retries: 30}

  zookeeper:
    image: zookeeper:3.8.4
    environment:
      ZOO_TICK_TIME: "500"  # allows a TTL of a few seconds
      ZOO_CFG_EXTRA: maxSessionTimeout=60000
      ZOO_MAX_CLIENT_CNXNS: "0"
      ZOO_ADMINSERVER_ENABLED: "false"
    ports: ["127.0.0.1:2181:2181"]
    healthcheck:
      test: [CMD, zkServer.sh, status]
      <<: *patience

  consul:
    image: hashicorp/consul:1.20.5
    command: [agent, -dev, -client=0.0.0.0, -hcl=disable_update_check=true]
    ports: ["127.0.0.1:8500:8500"]
    healthcheck:
      test: [CMD, consul, operator, raft, list-peers]
      <<: *patience

  redis: &redis
    image: redis:7.4.2
    command: [redis-server, --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      <<: *patience

  # With the one above, three servers for Redlock. Sentinel and Cluster would announce addresses that the host cannot reach.
  redis-2: {<<: *redis, ports: ["127.0.0.1:6380:6379"]}
  redis-3: {<<: *redis, ports: ["127.0.0.1:6381:6379"]}

  postgresql:
    image: postgres:17.4
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      <<: *patience
