package main

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/gomodule/redigo/redis"
)

const (
	redisPort = "6379"
	local     = "127.0.0.1"
	// nowhere is a port on which nothing listens. A replica of it takes no writes and keeps its data.
	nowhere      = "1"
	redisTimeout = 500 * time.Millisecond
)

// run sends each command in turn, and returns the last reply.
func run(host string, commands ...string) (reply any, err error) {
	conn, err := redis.Dial("tcp", net.JoinHostPort(host, redisPort),
		redis.DialConnectTimeout(redisTimeout), redis.DialReadTimeout(redisTimeout), redis.DialWriteTimeout(redisTimeout))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	for _, command := range commands {
		words := strings.Fields(command)
		if reply, err = conn.Do(words[0], redis.Args{}.AddFlat(words[1:])...); err != nil {
			return nil, fmt.Errorf("%s: %w", command, err)
		}
	}
	return reply, nil
}

// replication is what a server says of its role.
type replication struct {
	primary, linked bool
	// offset is how much of the stream of writes it has.
	offset int64
}

func replicationOf(host string) (r replication, err error) {
	info, err := redis.String(run(host, "INFO replication"))
	for line := range strings.FieldsSeq(info) {
		switch key, value, _ := strings.Cut(line, ":"); key {
		case "role":
			r.primary = value == "master"
		case "master_link_status":
			r.linked = value == "up"
		case "master_repl_offset":
			r.offset, err = strconv.ParseInt(value, 10, 64)
		}
	}
	return r, err
}
