package main

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"

	"drover.dev/drover/test/guests/subject/game"
	"drover.dev/drover/test/guests/subject/report"
)

type connKey struct{}

func withConn(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, conn)
}

// addAddressRoutes tell how the program sees its own addresses, and how another that it dials does.
func addAddressRoutes(mux *http.ServeMux) {
	mux.HandleFunc("/self", func(w http.ResponseWriter, r *http.Request) {
		conn := r.Context().Value(connKey{}).(*net.TCPConn)
		self := report.Self{Local: addrOf(conn.LocalAddr()), Caller: addrOf(conn.RemoteAddr())}
		// It has none unless the pod tracks connections.
		if dialled, err := originalDestination(conn); err == nil {
			self.Dialled = dialled.Addr()
		}
		link, err := net.InterfaceByName("eth0")
		must(err)
		assigned, err := link.Addrs()
		must(err)
		for _, prefix := range assigned {
			self.Link = append(self.Link, netip.MustParsePrefix(prefix.String()).Addr())
		}
		_ = json.NewEncoder(w).Encode(self)
	})
	var bound []net.Listener
	mux.HandleFunc("/self/bind", func(_ http.ResponseWriter, r *http.Request) {
		own := addrOf(r.Context().Value(connKey{}).(net.Conn).LocalAddr())
		bound = append(bound, listen(netip.AddrPortFrom(own, 0).String(), false))
	})
	mux.HandleFunc("/self/at/{address}", func(w http.ResponseWriter, r *http.Request) {
		var local net.Addr
		dial := func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err == nil {
				local = conn.LocalAddr()
			}
			return conn, err
		}
		request, err := http.NewRequestWithContext(r.Context(), http.MethodGet, "http://"+r.PathValue("address")+"/self", nil)
		must(err)
		response, err := (&http.Transport{DialContext: dial, DisableKeepAlives: true}).RoundTrip(request)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer func() { _ = response.Body.Close() }()
		call := report.Call{From: addrOf(local)}
		must(json.NewDecoder(response.Body).Decode(&call.Answer))
		_ = json.NewEncoder(w).Encode(call)
	})
}

func addrOf(a net.Addr) netip.Addr { return netip.MustParseAddrPort(a.String()).Addr().Unmap() }

// addGameRoutes begin a game's server or one of its players, and tell whom each has heard.
func addGameRoutes(mux *http.ServeMux) {
	var parties sync.Map
	mux.HandleFunc("POST /game/{name}", func(_ http.ResponseWriter, r *http.Request) {
		if server, err := netip.ParseAddrPort(r.PathValue("name")); err == nil {
			conn, err := net.ListenUDP("udp", nil)
			must(err)
			parties.Store(r.PathValue("name"), game.Play(conn, server))
			return
		}
		conn, err := net.ListenUDP("udp", &net.UDPAddr{Port: game.Port})
		must(err)
		parties.Store(r.PathValue("name"), game.Serve(conn))
	})
	mux.HandleFunc("GET /game/{name}", func(w http.ResponseWriter, r *http.Request) {
		if party, found := parties.Load(r.PathValue("name")); found {
			_ = json.NewEncoder(w).Encode(party.(*game.Party).Heard())
		}
	})
}

// addMoveRoutes are hooks that note their calls. /hooks/wait answers 202 until /hooks/agree has been called.
func addMoveRoutes(mux *http.ServeMux) {
	var mu sync.Mutex
	calls, agreed := map[string][]json.RawMessage{}, false
	mux.HandleFunc("/hooks/{name}", func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		name := r.PathValue("name")
		if agreed = agreed || name == "agree"; r.Method == http.MethodGet {
			_ = json.NewEncoder(w).Encode(calls[name])
			return
		}
		body, _ := io.ReadAll(r.Body)
		if calls[name] = append(calls[name], body); name == "wait" && !agreed {
			w.WriteHeader(http.StatusAccepted)
		}
	})
}
