// Command filer does with files what the end-to-end tests ask of it, and keeps
// what it has opened, mapped, locked and watched.
//
//	GET /OPERATION?arg=A&arg=B
package main

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
)

// operation takes as many arguments as it needs of those in the request.
type operation func(args []string) (string, error)

func main() {
	h := newHolder()
	operations := map[string]operation{
		"open": h.open, "close": h.close, "read": h.read, "write": h.write, "list": h.list, "stat": h.stat,
		"map": h.mapFile, "peek": h.peek, "poke": h.poke,
		"lock": h.lock, "locks": h.locks, "watch": h.watch, "events": h.events, "listen": h.listen,
		"chdir":    func(args []string) (string, error) { return "", os.Chdir(args[0]) },
		"cat":      func(args []string) (string, error) { text, err := os.ReadFile(args[0]); return string(text), err },
		"populate": populate, "crowd": crowd, "describe": describe,
	}
	var mu sync.Mutex
	http.HandleFunc("/{operation}", func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		answer, err := operations[r.PathValue("operation")](r.URL.Query()["arg"])
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		_, _ = fmt.Fprint(w, answer)
	})
	go func() { log.Fatal(http.ListenAndServe(":"+os.Args[1], nil)) }()
	stopping := make(chan os.Signal, 1)
	signal.Notify(stopping, syscall.SIGTERM)
	<-stopping
}
