package responder

import (
	"bufio"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"drover.dev/drover/network/kernel"
)

const (
	maxProbeConnections = 256 // for each address family
	maxProbeBytes       = 64 << 10
	probeTimeout        = 5 * time.Second
)

// probeServer passes every kind of probe on one loopback port for each address family.
type probeServer struct {
	http  *http.Server
	ports map[byte]uint16 // by family.proto
}

func startProbeServer() (*probeServer, error) {
	config, err := probeTLSConfig()
	if err != nil {
		return nil, err
	}
	// TLS ends beneath the HTTP server, which so sees all HTTP/2 as unencrypted.
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	s := &probeServer{ports: map[byte]uint16{}, http: &http.Server{
		Handler: http.HandlerFunc(answerProbe), Protocols: &protocols, MaxHeaderBytes: maxProbeBytes,
		ReadTimeout: probeTimeout, WriteTimeout: probeTimeout, IdleTimeout: probeTimeout,
		HTTP2:    &http.HTTP2Config{MaxConcurrentStreams: 8},
		ErrorLog: log.New(io.Discard, "", 0),
	}}
	for _, loopback := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: loopback.AsSlice()})
		if err != nil && loopback.Is6() {
			continue // IPv6 is off; Divert says so if a pod needs it
		} else if err != nil {
			return nil, err
		}
		s.ports[kernel.FamilyOf(loopback).Proto] = netip.MustParseAddrPort(listener.Addr().String()).Port()
		go func() {
			_ = s.http.Serve(sniffingListener{netutil.LimitListener(listener, maxProbeConnections), config})
		}()
	}
	return s, nil
}

func (s *probeServer) close() error { return s.http.Close() }

func answerProbe(w http.ResponseWriter, r *http.Request) {
	_, _ = io.CopyN(io.Discard, r.Body, maxProbeBytes)
	if r.ProtoMajor != 2 || !strings.HasPrefix(r.URL.Path, "/grpc.health.v1.Health/") {
		// A connection that is kept open would outlast the diversion.
		w.Header().Set("Connection", "close")
		return
	}
	w.Header().Set("Content-Type", "application/grpc")
	w.Header().Set("Trailer", "Grpc-Status")
	// One uncompressed message of two bytes: HealthCheckResponse{status: SERVING}.
	_, _ = w.Write([]byte{0, 0, 0, 0, 2, 0x08, 0x01})
	w.Header().Set("Grpc-Status", "0")
}

// probeTLSConfig makes a throwaway certificate, which the kubelet does not verify.
func probeTLSConfig() (*tls.Config, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{NotBefore: time.Now(), NotAfter: time.Now().AddDate(10, 0, 0)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		NextProtos:   []string{"h2", "http/1.1"},
		MinVersion:   tls.VersionTLS12,
	}, nil
}

// sniffingListener accepts plain and TLS connections alike.
type sniffingListener struct {
	net.Listener
	config *tls.Config
}

func (l sniffingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	// The first byte is awaited on first use, so a silent client does not hold up others.
	return sniffedConn{conn, sync.OnceValue(func() io.ReadWriter {
		const tlsHandshake = 0x16
		buffered := bufferedConn{conn, bufio.NewReader(conn)}
		if first, err := buffered.reader.Peek(1); err == nil && first[0] == tlsHandshake {
			return tls.Server(buffered, l.config)
		}
		return buffered
	})}, nil
}

type sniffedConn struct {
	net.Conn
	stream func() io.ReadWriter
}

func (c sniffedConn) Read(p []byte) (int, error)  { return c.stream().Read(p) }
func (c sniffedConn) Write(p []byte) (int, error) { return c.stream().Write(p) }

type bufferedConn struct {
	net.Conn
	reader *bufio.Reader
}

func (c bufferedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
