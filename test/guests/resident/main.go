// Command resident holds kernel state for the end-to-end tests of processes, and
// checks it on request. Each argument names a fixture.
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"time"
)

// A fixture acquires something, and returns its check. A check panics if that is
// not as it was left, and leaves it ready for the next.
type fixture func() (check func())

var fixtures = map[string]fixture{
	"children": children, "pipes": pipes, "timers": timers, "polls": polls, "locks": locks, "signals": signals,
	"clock": clock, "logs": logs, "lazy-fork": lazyFork, "forks": forks, "segment": segment,
	"watched-sockets": watchedSockets(false), "renumbered-socket": watchedSockets(true),
	"sysv-owner": sysvOwner, "sysv-guest": sysvGuest,
	"mapping-owner": mappingOwner, "mapping-guest": mappingGuest,
	"memfd-owner": memfdOwner, "memfd-guest": memfdGuest,
	"fifos-owner": func() func() { return fifos("a", "b") }, "fifos-guest": func() func() { return fifos("b", "a") },
	"unix-owner": unixOwner, "unix-guest": unixGuest,
	"busy-owner": busyServer, "busy-guest": busyClients,
	"socket-options": socketOptions, "multicast": multicast, "socket-names": socketNames, "senders": senders, "empty-datagrams": emptyDatagrams, "unread-udp": unreadUDP, "listener": childListener,
	"idle-fifos": idleFIFOs, "ended-input": endedInput, "terminals": terminals, "thread-files": threadFiles, "removed-folder": removedFolder, "lease": lease,
	"thread-settings": threadSettings, "cpu-table": cpuTable, "pid-counter": pidCounter, "locked-memory": lockedMemory, "locked-future": lockedFuture, "mdwe": writableCode, "merged-pages": mergedPages, "machine-check": earlyMachineCheck, "stops": stops, "semaphore-undo": semaphoreUndo, "sleepers": sleepers,
	"own-continue": ownContinue,
}

func main() {
	address := flag.String("listen", ":8080", "where to serve HTTP")
	obstacle := flag.String("hold", "", "something to hold that keeps the pod from moving live")
	flag.Parse()
	if *obstacle != "" {
		obstacles[*obstacle]()
	}
	checks := map[string]func(){}
	for _, name := range flag.Args() {
		checks[name] = fixtures[name]()
	}

	instance := rand.Text()
	http.HandleFunc("/instance", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, instance) })
	// The answer has a line for each check that fails.
	http.HandleFunc("/check", func(w http.ResponseWriter, _ *http.Request) {
		for _, name := range flag.Args() {
			if failure := attempt(checks[name]); failure != nil {
				_, _ = fmt.Fprintf(w, "%s: %v\n", name, failure)
			}
		}
	})
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	log.Fatal(http.Serve(get(config.Listen(context.Background(), "tcp", *address)), nil))
}

func attempt(check func()) (failure any) {
	defer func() { failure = recover() }()
	check()
	return nil
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func get[T any](value T, err error) T {
	must(err)
	return value
}

func equal[T comparable](what string, got, want T) {
	if got != want {
		panic(fmt.Sprintf("%s is %v, not %v", what, got, want))
	}
}

func await(what string, condition func() bool) {
	for deadline := time.Now().Add(20 * time.Second); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			panic("waited in vain for " + what)
		}
	}
}
