package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
)

const leaderReply = `{"conditions": [{"type": "Leader", "status": %q}]}`

// addRoleRoutes serves a condition probe and the two role hooks, all of which a test can steer.
func addRoleRoutes(mux *http.ServeMux) {
	var mu sync.Mutex
	reply, declines, calls := fmt.Sprintf(leaderReply, "False"), false, []string{}
	handle := func(pattern string, serve http.HandlerFunc) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			mu.Lock()
			defer mu.Unlock()
			serve(w, r)
		})
	}
	handle("/role/probe", func(w http.ResponseWriter, _ *http.Request) {
		if reply == "" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = io.WriteString(w, reply)
	})
	handle("/role/reply", func(_ http.ResponseWriter, r *http.Request) { reply = r.FormValue("text") })
	handle("/role/decline", func(http.ResponseWriter, *http.Request) { declines = true })
	handle("/role/calls", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, strings.Join(calls, "\n")) })
	for hook, status := range map[string]string{"promote": "True", "demote": "False"} {
		handle("POST /role/"+hook, func(w http.ResponseWriter, r *http.Request) {
			var call struct {
				Epoch  int
				Leader struct{ IP string }
			}
			must(json.NewDecoder(r.Body).Decode(&call))
			calls = append(calls, strings.TrimSpace(fmt.Sprint(hook, " ", call.Epoch, " ", call.Leader.IP)))
			if declines && call.Leader.IP == "" {
				http.Error(w, "not now", http.StatusConflict)
				return
			}
			reply = fmt.Sprintf(leaderReply, status)
		})
	}
}
