// Command subject is the program that the end-to-end tests move. It keeps
// rewriting its memory, and can tell whether a single page is stale.
package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"drover.dev/drover/test/guests/subject/report"
)

func main() {
	address := flag.String("listen", ":8080", "where to serve HTTP")
	grpcAddress := flag.String("grpc", "", "where to serve gRPC health checks")
	mebibytes := flag.Int("memory", 8, "MiB of memory to keep rewriting")
	obstacle := flag.String("hold", "", "something to hold that keeps the pod from moving live")
	var witness netip.AddrPort
	flag.TextVar(&witness, "witness", witness, "where to send a datagram twenty times a second")
	probe := flag.Bool("features", false, "only print which optional kernel features there are")
	sidecar := flag.Bool("sidecar", false, "only relay redirected connections")
	scribble := flag.Bool("scribble", false, "rewrite the memory as fast as one core allows")
	order := flag.String("give", "", "only change the open files of another process")
	flag.Parse()
	if *order != "" {
		must(give(*order))
		return
	}
	if *sidecar {
		runSidecar()
	}
	if *probe {
		fmt.Println(useFeatures())
		return
	}

	s := &subject{instance: rand.Text(), memory: newMemory(*mebibytes), hits: map[string]int{}}
	must(hold(*obstacle))
	go s.watchClock()
	if *scribble {
		go s.memory.scribble()
	}
	if witness.IsValid() {
		go s.beat(witness)
	}
	if *grpcAddress != "" {
		server := grpc.NewServer()
		grpc_health_v1.RegisterHealthServer(server, health.NewServer())
		go func() { must(server.Serve(listen(*grpcAddress, false))) }()
	}
	server := http.Server{Handler: s.routes(), ConnContext: withConn}
	go func() { must(server.Serve(listen(*address, *obstacle == "mptcp"))) }()

	fmt.Println("started", s.instance)
	stopping, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	<-stopping.Done()
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func listen(address string, multipath bool) net.Listener {
	var config net.ListenConfig
	config.SetMultipathTCP(multipath)
	listener, err := config.Listen(context.Background(), "tcp", address)
	must(err)
	return listener
}

type subject struct {
	instance   string
	memory     *memory
	longestGap atomic.Int64

	mu   sync.Mutex
	hits map[string]int
}

// watchClock reads the wall clock, since the monotonic one skips the pause.
func (s *subject) watchClock() {
	last := time.Now().UnixNano()
	for range time.Tick(10 * time.Millisecond) {
		now := time.Now().UnixNano()
		s.longestGap.Store(max(s.longestGap.Load(), now-last))
		last = now
	}
}

func (s *subject) routes() http.Handler {
	mux := http.NewServeMux()
	surroundingsRoutes(mux)
	mux.HandleFunc("/state", func(w http.ResponseWriter, _ *http.Request) {
		state := report.State{Instance: s.instance, LongestGap: time.Duration(s.longestGap.Load())}
		state.Hostname, _ = os.Hostname()
		state.Confined = isConfined()
		state.Writes, state.Corrupt = s.memory.check()
		s.mu.Lock()
		state.Hits = maps.Clone(s.hits)
		s.mu.Unlock()
		_ = json.NewEncoder(w).Encode(state)
	})
	mux.HandleFunc("/hit/{name}", func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.hits[r.PathValue("name")]++
		_, _ = fmt.Fprint(w, s.instance)
	})
	mux.HandleFunc("/log/{text}", func(_ http.ResponseWriter, r *http.Request) { fmt.Println(r.PathValue("text")) })
	mux.HandleFunc("/features", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, useFeatures()) })
	addCallRoutes(mux)
	addRoleRoutes(mux)
	addAddressRoutes(mux)
	addGameRoutes(mux)
	addMoveRoutes(mux)
	mux.HandleFunc("/crash", func(http.ResponseWriter, *http.Request) { os.Exit(3) })
	mux.HandleFunc("/exhaust", func(http.ResponseWriter, *http.Request) {
		for {
			newMemory(64)
		}
	})

	// Handoff hooks that misbehave.
	mux.HandleFunc("/refuse", func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "not now", http.StatusConflict) })
	mux.HandleFunc("/hang", func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	mux.Handle("/redirect", http.RedirectHandler("/hit/redirected", http.StatusTemporaryRedirect))
	mux.HandleFunc("/flood", func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusInternalServerError)
		for range 1 << 20 {
			if _, err := fmt.Fprintf(w, "%01024d", 0); err != nil {
				return
			}
		}
	})
	return mux
}
