package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"time"
)

const maxBody = 4096

var peers = &http.Client{Timeout: 3 * time.Second, Transport: &http.Transport{}}

// reading is the answer to every request, and the state that is handed over.
type reading struct {
	Count uint64 `json:"count"`
	// Pod is the one that holds the count.
	Pod string `json:"pod"`
}

type counter struct {
	name, predecessor, peerPort string
	delay                       time.Duration

	mutex sync.Mutex
	count uint64
	// inherited means that the predecessor has handed the count over.
	inherited bool
	// candidate is the peer that the hook was last called with, first at askedAt.
	candidate peer
	askedAt   time.Time
	// successor, once set, holds the count. This pod then passes requests on, and
	// keeps each answer in case the successor dies before the Service switches.
	successor peer
}

type peer struct {
	Name string     `json:"name"`
	IP   netip.Addr `json:"ip"`
}

func (c *counter) clientAPI() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /ready", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /count", c.serve)
	mux.HandleFunc("POST /increment", c.serve)
	return mux
}

func (c *counter) peerAPI() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /handoff", c.handOver)
	mux.HandleFunc("PUT /v1/state", c.inherit)
	mux.HandleFunc("GET /v1/count", c.serveForPredecessor)
	mux.HandleFunc("POST /v1/increment", c.serveForPredecessor)
	return http.MaxBytesHandler(mux, maxBody)
}

func (c *counter) serve(w http.ResponseWriter, r *http.Request) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.successor.IP.IsValid() {
		answer, err := c.call(c.successor, r.Method, strings.TrimPrefix(r.URL.Path, "/v1"), "")
		if err == nil {
			c.count = answer.Count
			// The client's next connection may find the successor directly.
			w.Header().Set("Connection", "close")
			reply(w, answer)
			return
		}
		log.Printf("taking the count back from %s: %v", c.successor.Name, err)
		c.successor = peer{}
	}
	if r.Method == http.MethodPost {
		c.count++
	}
	reply(w, reading{Count: c.count, Pod: c.name})
}

// serveForPredecessor refuses after a restart, so that the predecessor takes the count back.
func (c *counter) serveForPredecessor(w http.ResponseWriter, r *http.Request) {
	c.mutex.Lock()
	inherited := c.inherited
	c.mutex.Unlock()
	if !inherited {
		http.Error(w, "nothing was handed over", http.StatusConflict)
		return
	}
	c.serve(w, r)
}

// handOver is the hook. It is called again after 202, and maybe after 200 too.
func (c *counter) handOver(w http.ResponseWriter, r *http.Request) {
	var call struct {
		Peer peer `json:"peer"`
	}
	if err := json.NewDecoder(r.Body).Decode(&call); err != nil || !call.Peer.IP.IsValid() {
		http.Error(w, "the body must be JSON with peer.ip", http.StatusBadRequest)
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.successor == call.Peer {
		return
	}
	if c.candidate != call.Peer {
		c.candidate, c.askedAt = call.Peer, time.Now()
		log.Printf("asked to hand over to %s", call.Peer.Name)
	}
	if time.Since(c.askedAt) < c.delay {
		w.WriteHeader(http.StatusAccepted)
		return
	}
	if _, err := c.call(call.Peer, http.MethodPut, "/state", fmt.Sprintf(`{"count":%d}`, c.count)); err != nil {
		// If the peer is dead, Drover will come back with another.
		log.Printf("cannot hand over to %s yet: %v", call.Peer.Name, err)
		w.WriteHeader(http.StatusAccepted)
		return
	}
	c.successor = call.Peer
	log.Printf("handed count %d over to %s", c.count, call.Peer.Name)
}

func (c *counter) inherit(w http.ResponseWriter, r *http.Request) {
	if sender, _, _ := net.SplitHostPort(r.RemoteAddr); c.predecessor != "" && sender != c.predecessor {
		http.Error(w, "only the predecessor may hand over", http.StatusForbidden)
		return
	}
	var state reading
	if err := json.NewDecoder(r.Body).Decode(&state); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	// The successor of a deleted pod is told of no predecessor, and has been counting already.
	if c.predecessor == "" && !c.inherited {
		state.Count += c.count
	}
	c.count, c.inherited = state.Count, true
	log.Printf("inherited count %d from %s", c.count, r.RemoteAddr)
	reply(w, reading{Count: c.count, Pod: c.name})
}

func (c *counter) call(to peer, method, path, body string) (answer reading, err error) {
	request, err := http.NewRequest(method, "http://"+net.JoinHostPort(to.IP.String(), c.peerPort)+"/v1"+path, strings.NewReader(body))
	if err != nil {
		return answer, err
	}
	response, err := peers.Do(request)
	if err != nil {
		return answer, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return answer, fmt.Errorf("it answered %s", response.Status)
	}
	return answer, json.NewDecoder(io.LimitReader(response.Body, maxBody)).Decode(&answer)
}

func reply(w http.ResponseWriter, answer reading) {
	w.Header().Set("Content-Type", "application/json")
	if err := json.NewEncoder(w).Encode(answer); err != nil {
		log.Print(err)
	}
}
