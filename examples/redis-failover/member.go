package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	maxBody = 64 << 10
	// catchUp is how long a primary that steps down waits for a replica to have all its writes.
	catchUp = 5 * time.Second
)

// call is the body of both hooks.
type call struct {
	Epoch   int64
	Leader  *peer
	Members []peer
}

type peer struct {
	Name string
	IP   netip.Addr
}

// refusal is answered with 409.
type refusal string

func (r refusal) Error() string { return string(r) }

type member struct {
	mutex sync.Mutex
	// epoch is the highest that was heard of.
	epoch int64
}

func (m *member) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /conditions", conditions)
	mux.HandleFunc("GET /ready", ready)
	mux.HandleFunc("POST /promote", m.hook(promote))
	mux.HandleFunc("POST /demote", m.hook(demote))
	return http.MaxBytesHandler(mux, maxBody)
}

func conditions(w http.ResponseWriter, _ *http.Request) {
	own, err := replicationOf(local)
	switch {
	case err != nil:
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	case own.primary:
		_, _ = fmt.Fprint(w, `{"conditions": [{"type": "Leader", "status": "True", "reason": "Primary"}]}`)
	default:
		_, _ = fmt.Fprint(w, `{"conditions": [{"type": "Leader", "status": "False", "reason": "Replica"}]}`)
	}
}

func ready(w http.ResponseWriter, _ *http.Request) {
	if own, _ := replicationOf(local); !own.primary && !own.linked {
		http.Error(w, "it neither leads nor follows", http.StatusServiceUnavailable)
	}
}

// hook refuses a call that a later one has overtaken.
func (m *member) hook(act func(call) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var c call
		if err := json.NewDecoder(r.Body).Decode(&c); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		m.mutex.Lock()
		defer m.mutex.Unlock()
		var err error = refusal(fmt.Sprintf("epoch %d is over", c.Epoch))
		if c.Epoch >= m.epoch {
			m.epoch, err = c.Epoch, act(c)
		}
		if _, refused := errors.AsType[refusal](err); refused {
			http.Error(w, err.Error(), http.StatusConflict)
		} else if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	}
}

// ahead returns a replica that has at least so much of the stream of writes. A server
// that still takes itself for the primary has another history, and does not count.
func ahead(members []peer, offset int64) (name string, found bool) {
	i := slices.IndexFunc(members, func(p peer) bool {
		other, err := replicationOf(p.IP.String())
		return err == nil && !other.primary && other.offset >= offset
	})
	if i < 0 {
		return "", false
	}
	return members[i].Name, true
}

func promote(c call) error {
	own, err := replicationOf(local)
	if err != nil {
		return err
	}
	if name, found := ahead(c.Members, own.offset+1); found {
		return refusal(name + " is further ahead")
	}
	if _, err = run(local, "REPLICAOF NO ONE"); err == nil {
		log.Printf("promoted in epoch %d", c.Epoch)
	}
	return err
}

// demote closes the clients' connections, so that they find the new primary through the Service.
func demote(c call) error {
	own, err := replicationOf(local)
	if err != nil {
		return err
	}
	follow := "REPLICAOF " + local + " " + nowhere
	if c.Leader != nil {
		follow = "REPLICAOF " + c.Leader.IP.String() + " " + redisPort
	} else if own.primary {
		defer run(local, "CLIENT UNPAUSE") //nolint:errcheck // The pause ends by itself too.
		if err := handOverLastWrites(c.Members); err != nil {
			return err
		}
	}
	if own.primary {
		_, err = run(local, follow, "CLIENT KILL TYPE normal")
	} else {
		_, err = run(local, follow)
	}
	return err
}

// handOverLastWrites leaves writes paused.
func handOverLastWrites(members []peer) error {
	if _, err := run(local, fmt.Sprintf("CLIENT PAUSE %d WRITE", 2*catchUp.Milliseconds())); err != nil {
		return err
	}
	own, err := replicationOf(local)
	for deadline := time.Now().Add(catchUp); err == nil; time.Sleep(20 * time.Millisecond) {
		if _, found := ahead(members, own.offset); found {
			break
		} else if time.Now().After(deadline) {
			return refusal("no replica has caught up")
		}
	}
	return err
}
